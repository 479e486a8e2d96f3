// Every series, reward term and component of a trace at the fixed step, for each overlaid episode.

import { column, rowNumbers } from "../api.js";
import { notice } from "../dom.js";
import { integer, listed } from "../format.js";
import { selector } from "../selectors.js";
import { Panel } from "../widgets/panel.js";
import { overlayTable } from "./episode-facts.js";
import { episodesArgument } from "./locating.js";
import { stepRange, withoutEvaluation } from "./step-charts.js";
import { componentsOf } from "./traces.js";

// More would make a click slow. A larger trace, such as a picture, has a panel of its own.
const MOST_SERIES = 200;
const MOST_COMPONENTS = 1000;

export function fixedStepPanel() {
  const panel = new Panel("fixed-step");
  /** With no step fixed, it shows the first at which there is a trace. */
  panel.update = (state, run, { shown }, metrics, traces) => {
    const step = state.step ?? Math.min(...traces.map(({ firstStep }) => Number(firstStep)));
    let room = MOST_COMPONENTS;
    const fitting = traces
      .toSorted((a, b) => componentsOf(a) - componentsOf(b))
      .filter((trace) => (room -= componentsOf(trace)) >= 0);
    const series = metrics.slice(0, MOST_SERIES);
    const unlisted = [
      ...metrics.slice(MOST_SERIES).map(({ metric }) => metric),
      ...traces.filter((trace) => !fitting.includes(trace)).map(({ name }) => name),
    ];
    const draw = (frame) => {
      const subtitle = state.step == null ? "click a chart to fix another" : "";
      const note = unlisted.length > 0 && `Too many values to list: ${listed(unlisted)}.`;
      if (!frame.length) return { subtitle, note, content: notice("No value at this step"), warnings: [] };
      const [names, rlSteps] = [column(frame, "series").map(withoutEvaluation), column(frame, "rl_step")];
      // The series, which alone have an RL step, then the reward's terms, then the other traces.
      const rank = (row) => (rlSteps[row] != null ? 0 : names[row].startsWith("terms/") ? 1 : 2);
      const rows = rowNumbers(frame).sort((a, b) => rank(a) - rank(b));
      const content = overlayTable(frame, rows, shown, (row) => ({ name: names[row], kind: rank(row) }));
      return { subtitle, note, content, warnings: [] };
    };
    const request = {
      ...run.scope,
      episodes: episodesArgument(shown),
      series: series.length ? series.map(selector) : undefined,
      traces: fitting.length ? fitting.map(({ name }) => name) : undefined,
      steps: stepRange(step),
    };
    panel.element.hidden = !Number.isFinite(step) || !(series.length || fitting.length);
    if (panel.element.hidden) return;
    const depends = [shown, unlisted, state.step];
    return panel.show({ title: `At step ${integer(step)}`, call: ["fetch_episode_steps", request], depends, draw });
  };
  return panel;
}
