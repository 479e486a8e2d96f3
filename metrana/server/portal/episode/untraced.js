// For an episode without traces: why it has none, the way to one that has them, and its summaries.

import { call, column, float, rowNumbers } from "../api.js";
import { button, dialog, failure, h, notice, refill } from "../dom.js";
import { integer } from "../format.js";
import { openEpisode } from "../navigation.js";
import { AXES, range, summary } from "../selectors.js";
import { Panel } from "../widgets/panel.js";
import { table } from "../widgets/table.js";
import { rlStepsOf } from "./locating.js";

// In RL steps on either side. The narrow searches are quick, and find an episode of much the same policy.
const REACHES = [0, 16, 256, Infinity];
const MOST_COMPONENTS = 500;
const OF_EVERY_COMPONENT = ["min", "max", "mean"];
const NEVER_RECORDED =
  'No episode here has traces. To see observations and actions step by step, give the integration record=["observation", "action"], or give log_rollout traces=.';

/** Opens the worst of the nearest episodes that have traces. */
async function openTraced(run, slice) {
  const [first, last] = (await rlStepsOf(run, slice)) ?? [0, 0];
  const result = run.metrics.find(({ scale }) => scale === "EPISODE");
  for (const reach of REACHES) {
    const frame = await call("fetch_rl_episodes", {
      ...run.scope,
      x_range: reach === Infinity ? undefined : range(AXES.rl_step, Math.max(0, first - reach), last + reach),
      filter: "has(trace)",
      order_by: result && `${summary(result, "min")} ASC`,
      max_episodes: 1,
    });
    if (frame.length) return openEpisode(column(frame, "environment_id")[0], column(frame, "episode")[0]);
  }
  throw new Error("No episode of this run has traces any longer.");
}

export function missingTracesNote() {
  const element = h("div.panel.missing-traces", { hidden: true, role: "note" });
  let place;
  const onward = button(
    "Open a nearby episode with traces",
    () => openTraced(...place).catch((error) => dialog("No episode was found", failure(error))),
    { className: "accented" },
  );
  element.update = (run, slice, { hasTraces, missingTraces, texts }) => {
    // A language model's episodes are texts, and nobody misses their traces.
    const why = missingTraces ?? (hasTraces === false && !texts.length && NEVER_RECORDED);
    place = [run, slice];
    element.hidden = !why;
    refill(element, h("span", {}, why), missingTraces && !hasTraces && onward);
  };
  return element;
}

export function summariesPanel() {
  const panel = new Panel("episode-summaries");
  /** `isWanted(component)` leaves out those that have a trace, or that the search or a label excludes. */
  panel.update = (place, isWanted, depends) => {
    const draw = ({ value: { summaries } }) => {
      const [{ values: components }, ...statistics] = summaries.columns;
      const subtitle = `over the steps of ${place.environment}, episode ${integer(place.episode)}`;
      const rows = rowNumbers(summaries).filter((row) => isWanted(components[row]));
      if (!rows.length) {
        const why = "An episode gets its summaries when it ends. A large run keeps those of at least one in ten.";
        return { subtitle, content: notice("None for this episode", why), warnings: [] };
      }
      const columns = statistics.flatMap(({ name: [label], values }) => {
        const numbers = values.map((value) => float(value) ?? (OF_EVERY_COMPONENT.includes(label) ? NaN : null));
        return rows.some((row) => numbers[row] != null) ? { label, values: numbers } : [];
      });
      const means = columns.find(({ label }) => label === "mean").values;
      rows.sort((a, b) => Number.isFinite(means[a]) - Number.isFinite(means[b]));
      const cut =
        rows.length > MOST_COMPONENTS && `The first ${MOST_COMPONENTS} of ${integer(rows.length)}: search for others.`;
      const content = table([{ label: "component", values: components }, ...columns], rows.slice(0, MOST_COMPONENTS));
      return { subtitle, content, note: cut, warnings: [] };
    };
    const request = { ...place, traces: false, videos: false };
    return panel.show({ title: "Summaries", call: ["fetch_episode", request], table: ["summaries"], depends, draw });
  };
  return panel;
}
