// The changes of a curve, and the explanation of one of them or of any range.

import { call, column, rowNumbers } from "../api.js";
import { inBackground } from "../background.js";
import { button, h, notice } from "../dom.js";
import { capitalised, count, number, span } from "../format.js";
import { NO_EXPLANATION, openEpisode, selection } from "../navigation.js";
import { AXES, allOf, range, selector } from "../selectors.js";
import { go } from "../state.js";
import { Panel } from "../widgets/panel.js";
import { relabelled } from "./label-picker.js";

const LABEL_TEST = /([\w./-]+|"(?:[^"\\]|\\.)*")\s*(?<![!~])==?\s*("(?:[^"\\]|\\.)*")/g;
const VERDICTS = {
  explained: "a cause stands out",
  unexplained: "some episodes changed, for no logged reason",
  everywhere: "it changed everywhere",
  nothing: "within the noise",
  too_little_data: "too little data",
};

export const canExplain = (run, { series, axis }) => run.marksEnds && series.episodic && axis === AXES.rl_step;

const explained = ({ series, summary }) => (series.scale === "EPISODE" ? selector(series) : summary);

/** The question keeps its own series and filter, so that following a finding does not change it. */
export const askWhy = (chosen, first, last) => ({
  whyfrom: first,
  whyto: last,
  whyseries: explained(chosen),
  whyfilter: chosen.filter,
});

/** Gives a function that returns the changes found so far, as a chart marks them. */
export function changeFinder(onarrival) {
  const latest = inBackground(onarrival);
  return (run, chosen) => {
    if (!canExplain(run, chosen)) return { changes: [] };
    const request = { ...run.scope, series: explained(chosen), filter: chosen.filter };
    const found = latest(JSON.stringify(request), run.stamp, () => call("find_changes", request));
    const frame = found?.value ?? { length: 0 };
    const changes = rowNumbers(frame).map((row) => {
      const [kind, first, last, text] = ["kind", "from_rl_step", "to_rl_step", "text"].map(
        (n) => column(frame, n)[row],
      );
      return { first, last, text, label: `${capitalised(kind)}: why?` };
    });
    return { changes, error: found?.error };
  };
}

function follow(finding, state, [first, last]) {
  let label = state.label;
  for (const [, key, value] of finding.series.matchAll(LABEL_TEST)) {
    const name = key.startsWith('"') ? JSON.parse(key) : key;
    if (name !== "evaluation") label = relabelled(name, JSON.parse(value), label ?? []);
  }
  // Two steps, so that the back button leads from the example to the filtered view.
  go({ ...selection(first, last), filter: allOf(state.whyfilter, finding.condition), label });
  openEpisode(finding.environment_id, finding.episode);
}

function findingRow(finding, open) {
  const { condition, series, kind, share, before, after, episodes, term } = finding;
  const percent = (part) => `${Math.round(100 * part)}%`;
  const moved =
    kind === "mix"
      ? `${percent(finding.fraction_before)} → ${percent(finding.fraction_after)} of the episodes`
      : after != null && `${before == null ? "mean" : `${number(before, 4)} →`} ${number(after, 4)}`;
  const facts = [moved, share != null && `${percent(share)} of the change`, count(episodes, "episode"), term];
  return h(
    "button.finding",
    { type: "button", onclick: open, title: "Filter by this, and open its example" },
    h("code", {}, condition || series),
    h("span", {}, facts.filter(Boolean).join(" · ")),
    h("span.example", {}, `${finding.environment_id}, episode ${finding.episode} ›`),
  );
}

/** `note` is shown with each explanation. */
export function explanationPanel(note) {
  const panel = new Panel("explanation", { tools: [button("Dismiss", () => go(NO_EXPLANATION))] });
  let redraw;
  const latest = inBackground(() => redraw());

  panel.update = (state, run) => {
    panel.element.hidden = state.whyfrom == null || !state.whyseries;
    redraw = () => panel.element.isConnected && panel.update(state, run);
    if (panel.element.hidden) return;
    const at = range(AXES.rl_step, state.whyfrom, state.whyto);
    const request = { run: run.name, series: state.whyseries, at, filter: state.whyfilter };
    const result = latest(JSON.stringify(request), run.stamp, () => call("explain", request));
    const draw = () => {
      if (result?.error) throw result.error;
      if (!result) return { content: notice("Looking for the cause…") };
      const found = result.value.value;
      const bounds = found.at ?? at.values;
      const rows = found.findings.map((finding) => findingRow(finding, () => follow(finding, state, bounds)));
      const [headline, ...rest] = found.sentences;
      return {
        source: result.value,
        note,
        subtitle: `in ${span("RL step", ...bounds)}: ${VERDICTS[found.verdict]}`,
        content: h(
          "div.explanation",
          {},
          h("strong", {}, headline),
          rows,
          rest.map((each) => h("p", {}, each)),
        ),
      };
    };
    return panel.show({
      title: "Why",
      depends: [request, result?.value?.text, result?.error?.message],
      load() {},
      draw,
    });
  };
  return panel;
}
