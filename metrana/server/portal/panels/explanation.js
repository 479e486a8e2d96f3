// Why the chosen curve changed in a range of RL steps.

import { button, h } from "../dom.js";
import { count, listed, number, span } from "../format.js";
import { labelsMeantBy, picksOf } from "../labels.js";
import { NO_EXPLANATION, openEpisode, selection } from "../navigation.js";
import { allOf } from "../selectors.js";
import { go } from "../state.js";
import { Panel } from "../widgets/panel.js";
import { choicesText } from "./leads.js";

const VERDICTS = {
  explained: "a cause stands out",
  unexplained: "some episodes changed, for no logged reason",
  everywhere: "it changed everywhere",
  nothing: "within the noise",
  too_little_data: "too little data",
};

export const askWhy = (first, last) => ({ ...NO_EXPLANATION, whyfor: null, whyfrom: first, whyto: last });

const labelsInWords = (labels) => labels.map(([key, values]) => `${key} ${listed(values)}`);

/** The question keeps its own series and filter, so that following a finding does not change it. */
function follow(finding, labels, request, [first, last]) {
  const narrowed = { filter: allOf(request.filter, finding.condition), label: picksOf(labels) };
  const kept = { whyseries: request.series, whyfilter: request.filter, whyfor: choicesText(narrowed) };
  // Two steps, so that the back button leads from the example to the filtered view.
  go({ ...selection(first, last), line: null, ...narrowed, ...kept });
  openEpisode(finding.environment_id, finding.episode);
}

function findingRow(finding, labels, open) {
  const { condition, kind, share, before, after, episodes, term } = finding;
  const percent = (part) => `${Math.round(100 * part)}%`;
  const moved =
    kind === "mix"
      ? `${percent(finding.fraction_before)} → ${percent(finding.fraction_after)} of the episodes`
      : after != null && `${before == null ? "mean" : `${number(before, 4)} →`} ${number(after, 4)}`;
  const facts = [moved, share != null && `${percent(share)} of the change`, count(episodes, "episode"), term];
  const slice = [...labelsInWords(labels), condition].filter(Boolean).join(", ");
  return h(
    "button.finding",
    { type: "button", onclick: open, title: "Filter by this, and open its example", "aria-label": slice },
    h("code", {}, slice),
    h("span", {}, facts.filter(Boolean).join(" · ")),
    h("span.example", {}, `${finding.environment_id}, episode ${finding.episode} ›`),
  );
}

/** `note` is shown with each explanation. */
export function explanationPanel(note) {
  const panel = new Panel("explanation", { tools: [button("Dismiss", () => go(NO_EXPLANATION))] });

  panel.update = (state, run, { series, filter }, { why }) => {
    panel.element.hidden = !why;
    if (!why) return;
    const { request, result } = why;
    const asked = labelsInWords(labelsMeantBy(request.series, series.stored));
    const isNarrowed = (filter ?? "") !== (request.filter ?? "") || asked.length < series.pinned.length;
    const episodes = request.filter ? `the episodes where ${request.filter}` : "all episodes";
    const question = `Among ${[episodes, ...asked].join(", ")}${isNarrowed ? ", as before you followed a finding" : ""}.`;
    const draw = ({ value: explanation }) => {
      const bounds = explanation.at ?? request.at.values;
      const rows = explanation.findings.map((finding) => {
        const labels = labelsMeantBy(finding.series, series.stored);
        return findingRow(finding, labels, () => follow(finding, labels, request, bounds));
      });
      const [headline, ...rest] = explanation.sentences;
      const sentences = rest.map((each) => h("p", {}, each));
      return {
        note: [(isNarrowed || request.filter || asked.length > 0) && question, note],
        subtitle: `in ${span("RL step", ...bounds)}: ${VERDICTS[explanation.verdict]}`,
        content: h("div.explanation", {}, h("strong", {}, headline), rows, sentences),
      };
    };
    const waiting = "Looking for the cause…";
    return panel.show({ title: "Why", fetched: result, waiting, table: ["findings"], depends: question, draw });
  };
  return panel;
}
