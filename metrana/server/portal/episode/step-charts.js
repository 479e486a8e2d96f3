// A chart of one series' steps, with a line for each overlaid episode.

import { column, rowNumbers, rowsByValue, take } from "../api.js";
import { button, notice } from "../dom.js";
import { count, integer, span } from "../format.js";
import { pinOf } from "../navigation.js";
import { bucketLines, bucketWidth, labelsOf } from "../panels/bucket-lines.js";
import { anchor, selector } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { isEnlarged, zoomAt } from "../widgets/looks.js";
import { episodesArgument } from "./locating.js";

export const CHART_HEIGHT = 170;
const NON_FINITE = { nan: NaN, inf: Infinity, neg_inf: -Infinity };

// About one a pixel.
export const bucketsFor = (title) => (isEnlarged(title) ? 4096 : 1024);

export const stepRange = (first, last = first) => ({ type: "StepRange", values: [first, last] });

export const withoutEvaluation = (name) => name.replace(/\{evaluation=true\}$|evaluation=true,|,evaluation=true/, "");

/** The charts of an episode share their zoom, as they do their cursor. */
export const zoomOf = ({ shown }) => zoomAt(shown.map(({ name, episode }) => pinOf(name, episode)));

export const pointWords = (width) => (width > 1 ? `; mean, min and max of ${count(width, "step")} a point` : "");

export const noSteps = (zoom) =>
  zoom.range
    ? notice(
        "No steps in this range",
        button("Zoom out", () => zoom.set()),
      )
    : notice("No steps stored here", "Move along the run with ← and →.");

/** A frame of `fetch_episode_steps` as a chart line for each series of each episode. */
export function stepLines(frame) {
  const [names, episodes, series] = ["environment_id", "episode", "series"].map((name) => column(frame, name));
  const keys = rowNumbers(frame).map((row) => `${episodes[row]} ${names[row].length} ${names[row]}${series[row]}`);
  return [...rowsByValue(keys).values()].map((rows) => {
    const read = (name) => take(column(frame, name), rows);
    // Every row has a value, so a missing one is NaN.
    const [x, y] = [read("env_step"), read("value").map((value) => value ?? NaN)];
    const marks =
      bucketWidth(frame) > 1
        ? Object.entries(NON_FINITE).flatMap(([kind, value]) =>
            read(kind).flatMap((times, i) => (times ? { x: x[i], value } : [])),
          )
        : y.flatMap((value, i) => (Number.isFinite(value) ? [] : { x: x[i], value }));
    const band = bucketWidth(frame) > 1 && { low: read("min"), high: read("max") };
    return { owner: names[rows[0]], episode: episodes[rows[0]], key: series[rows[0]], read, x, y, marks, ...band };
  });
}

function episodeLines(frame, series, shown) {
  return stepLines(frame).map((line) => {
    const rlSteps = line.read("rl_step");
    return {
      ...line,
      index: shown.findIndex(({ name, episode }) => name === line.owner && episode === line.episode),
      words: withoutEvaluation(line.key).slice(series.metric.length + 1, -1),
      detail: (i) => `RL step ${integer(rlSteps[i])}`,
      place: (i) => ({ step: line.x[i] }),
    };
  });
}

function rlStepLines(frame, _, shown) {
  return bucketLines(frame).map((line) => {
    const [episodes, steps] = [line.read("episode"), line.read("env_step")];
    return {
      ...line,
      index: shown.findIndex(({ name }) => name === line.owner),
      words: labelsOf(line),
      detail: (i) => `${episodes[i] == null ? "" : `episode ${integer(episodes[i])}, `}step ${integer(steps[i])}`,
      place: (i) => ({ step: steps[i], within: episodes[i] }),
    };
  });
}

/** Within an RL step each series counts its own points, so the chosen step has another x in each chart. */
function positionOf({ step, within = null }, line, width) {
  const [episodes, steps] = [line.read("episode"), line.read("env_step")];
  const index = steps.findIndex((each, i) => episodes[i] === within && (width > 1 ? each >= step : each === step));
  return index < 0 ? undefined : [line.x[index], line.x[index]];
}

export function showStepChart(panel, series, state, run, slice, cursor) {
  const { axis, byEpisode, names, own, position, shown } = slice;
  const zoom = byEpisode ? zoomOf(slice) : zoomAt([series.metric, axis.key, position]);
  const draw = (frame) => {
    const found = (byEpisode ? episodeLines : rlStepLines)(frame, series, shown).sort((a, b) => a.index - b.index);
    const where =
      byEpisode && shown.some(({ episode }) => episode !== own.episode)
        ? count(shown.length, "episode")
        : span(axis.noun, byEpisode ? (own.episode ?? position) : position);
    if (!found.length) return { subtitle: where, content: noSteps(zoom), warnings: [] };
    const isLabelled = found.length > new Set(found.map(({ index }) => index)).size;
    const lines = found.map((line, number) => ({
      ...line,
      label: [shown[line.index].label, line.words].filter(Boolean).join(" · "),
      color: lineColor(isLabelled ? number : line.index),
    }));
    const width = bucketWidth(frame);
    const ownLine = lines.find(({ index }) => shown[index] === own);
    const content = chart(lines, {
      title: series.metric,
      height: CHART_HEIGHT,
      noun: byEpisode ? "step" : "position",
      named: shown.length > 1,
      width,
      zoom,
      ...(byEpisode ? { cursor, leadsCursor: true } : { selected: ownLine && positionOf(state, ownLine, width) }),
      onpick: (_, line, i) => go({ ...line.place(i), of: line.key, own: line.index || null }, { replace: true }),
    });
    return { content, subtitle: where + pointWords(width), note: series.description, warnings: [] };
  };
  const what = { series: selector(series), buckets_count: bucketsFor(series.metric) };
  const ofEpisodes = { episodes: episodesArgument(shown), ...what, steps: zoom.range && stepRange(...zoom.range) };
  const ofRlStep = { environments: names, ...what, at: anchor(axis, position), include_timestamps: true };
  return panel.show({
    title: series.metric,
    call: byEpisode
      ? ["fetch_episode_steps", { ...run.scope, ...ofEpisodes }]
      : ["fetch_rl_env_float_series_buckets", { ...run.scope, ...ofRlStep }],
    depends: [shown, position, zoom.range, !byEpisode && [state.step, state.within, state.own]],
    draw,
  });
}
