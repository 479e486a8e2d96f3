// A chart of one series' steps, with a line for each overlaid episode.

import { notice } from "../dom.js";
import { count, integer, span } from "../format.js";
import { bucketLines, bucketWidth, labelsOf } from "../panels/bucket-lines.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { zoomAt } from "../widgets/looks.js";

const BUCKETS = 1024;
export const CHART_HEIGHT = 170;

/** All charts ask the same: every series, once for each different episode. The answer is shared among them. */
function loadLines(call, run, { shown, selectors }) {
  return Promise.all(
    shown.map(async (one, index) => {
      const environments = shown.filter(({ at }) => at.values[0] === one.at.values[0]).map(({ name }) => name);
      const request = {
        ...run.scope,
        environments,
        series: selectors,
        at: one.at,
        buckets_count: BUCKETS,
        include_timestamps: true,
      };
      const frame = await call("fetch_rl_env_float_series_buckets", request);
      frame.lines ??= bucketLines(frame);
      const lines = frame.lines.filter(({ owner }) => owner === one.name);
      return lines.map((line) => ({ ...line, index, width: bucketWidth(frame) }));
    }),
  );
}

/** Within an RL step each series counts its own points, so the chosen step has another x in each chart. */
function positionOf({ step, within = null }, line) {
  const [episodes, steps] = [line.read("episode"), line.read("env_step")];
  const index = steps.findIndex((each, i) => episodes[i] === within && (line.width > 1 ? each >= step : each === step));
  return index < 0 ? undefined : [line.x[index], line.x[index]];
}

export function showStepChart(panel, series, state, run, slice, cursor) {
  const { axis, byEpisode, own, position, shown } = slice;
  const draw = (loaded) => {
    const found = loaded.flat().filter(({ metric }) => metric === series.metric);
    const where =
      slice.isPinned && shown.length > 1
        ? count(shown.length, "episode")
        : span(axis.noun, shown.length > 1 ? position : own.at.values[0]);
    if (!found.length)
      return {
        subtitle: where,
        content: notice("No steps stored here", "Move along the run with ← and →."),
        warnings: [],
      };
    const isLabelled = found.length > new Set(found.map(({ index }) => index)).size;
    const lines = found.map((line, number) => {
      const [outer, inner] = byEpisode ? [line.read("rl_step")] : [line.read("episode"), line.read("env_step")];
      const episode = (i) => (outer[i] == null ? "" : `episode ${integer(outer[i])}, `);
      return {
        ...line,
        label: [shown[line.index].label, labelsOf(line)].filter(Boolean).join(" · "),
        color: lineColor(isLabelled ? number : line.index),
        detail: (i) => (byEpisode ? `RL step ${integer(outer[i])}` : `${episode(i)}step ${integer(inner[i])}`),
        place: (i) => (byEpisode ? { step: line.x[i] } : { step: inner[i], within: outer[i] }),
      };
    });
    const width = Math.max(...lines.map((line) => line.width));
    const ownLine = lines.find(({ index }) => shown[index] === own);
    const content = chart(lines, {
      title: series.metric,
      height: CHART_HEIGHT,
      noun: byEpisode ? "step" : "position",
      width,
      zoom: zoomAt([run.uid, series.id, shown]),
      ...(byEpisode ? { cursor, leadsCursor: true } : { selected: ownLine && positionOf(state, ownLine) }),
      onpick: (_, line, i) => go({ ...line.place(i), of: line.key, own: line.index || null }, { replace: true }),
    });
    const subtitle = width > 1 ? `${where}; mean, min and max of ${count(width, "step")} a point` : where;
    return { content, subtitle, note: series.description, warnings: [] };
  };
  const depends = [shown, !byEpisode && [state.step, state.within, state.own]];
  return panel.show({ title: series.metric, depends, load: (call) => loadLines(call, run, slice), draw });
}
