// Inside one episode or RL step, for one environment or several overlaid.

import { call, column } from "../api.js";
import { fill, h, notice } from "../dom.js";
import { count, integer, span } from "../format.js";
import { newestOnly } from "../newest-only.js";
import { bucketLines, bucketWidth, labelsOf } from "../panels/bucket-lines.js";
import { environmentPicker } from "../panels/environment-picker.js";
import { amongNames, factsPanel, historyPanel } from "../panels/episode-facts.js";
import { stepTable } from "../panels/step-table.js";
import { dataToggle } from "../panels/toolbar.js";
import { AXES, anchor, range, selector } from "../selectors.js";
import { current, go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { textBox, toggle } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";

const BUCKETS = 1024;
const MOST_CHARTS = 8;

async function someEnvironment(run) {
  const filter = `${selector(run.metrics.at(-1))} EXISTS`;
  const frame = await call("fetch_rl_envs", { run: run.name, at: range(AXES.rl_step), filter, max_environments: 1 });
  return frame.length ? frame : call("fetch_rl_envs", { run: run.name, max_environments: 1 });
}

/** Which environments are shown, where on the timeline, and which episode that is for each. */
async function locate(state, run) {
  const names = state.env?.length ? state.env : column(await someEnvironment(run), "environment_id");
  const stepMetrics = run.metrics.filter(({ scale }) => scale === "ENVIRONMENT_STEP");
  const byEpisode = state.by !== "rl_step" && run.metrics.some(({ episodic }) => episodic);
  const [axis, key] = byEpisode ? [AXES.episode, "episode"] : [AXES.rl_step, "rlstep"];
  const at = anchor(axis, state[key] ?? run.info[axis.latest] ?? 0);
  const frame = await call("fetch_rl_envs", { run: run.name, at, filter: amongNames(names) });
  const episodes = new Map(
    column(frame, "environment_id").map((name, row) => [name, column(frame, "current_episode")[row]]),
  );
  const latest = Math.max(0, ...column(frame, axis.latest));
  const position = state[key] ?? latest;
  const matching = stepMetrics.filter(
    ({ metric, episodic }) => (episodic || !byEpisode) && metric.includes(state.search ?? ""),
  );
  const metrics = matching.slice(0, MOST_CHARTS);
  return {
    ...{ names, axis, byEpisode, episodes, latest, position, metrics, matching },
    environment: names[0],
    at: anchor(axis, position),
    ownAnchor: anchor(axis, byEpisode ? (episodes.get(names[0]) ?? position) : position),
    selectors: metrics.map(selector),
    // The scrubber may have moved on while this was loading.
    held: current()[key],
    run: run.name,
    hasChoiceOfMetrics: stepMetrics.length > 1,
    move: (to) => ({ [key]: to, step: null }),
  };
}

function showChart(panel, series, state, run, { names, at, axis, byEpisode, episodes, position }) {
  const request = {
    run: run.name,
    environments: names,
    series: selector(series),
    at,
    buckets_count: BUCKETS,
    include_timestamps: true,
  };
  const draw = (frame) => {
    const found = bucketLines(frame).sort((a, b) => names.indexOf(a.owner) - names.indexOf(b.owner));
    const where = span(axis.noun, byEpisode && names.length === 1 ? (episodes.get(names[0]) ?? position) : position);
    if (!found.length)
      return { subtitle: where, content: notice("No steps stored here", "Move along the run with ← and →.") };
    const isLabelled = found.length > new Set(found.map(({ owner }) => owner)).size;
    const lines = found.map((line, index) => {
      const behind = byEpisode && episodes.get(line.owner) !== position && `episode ${episodes.get(line.owner)}`;
      const [outer, inner] = byEpisode ? [line.read("rl_step")] : [line.read("episode"), line.read("env_step")];
      const episode = (i) => (outer[i] == null ? "" : `episode ${integer(outer[i])}, `);
      return {
        ...line,
        label: [line.owner, labelsOf(line.key, series.metric), behind].filter(Boolean).join(" · "),
        color: lineColor(isLabelled ? index : names.indexOf(line.owner)),
        detail: (i) => (byEpisode ? `RL step ${integer(outer[i])}` : `${episode(i)}step ${integer(inner[i])}`),
      };
    });
    const width = bucketWidth(frame);
    const onpick = (step) => go({ step }, { replace: true });
    const content = chart(lines, {
      height: 190,
      noun: byEpisode ? "step" : "position",
      width,
      selected: state.step,
      onpick,
    });
    const subtitle = width > 1 ? `${where}; mean, min and max of ${count(width, "step")} a point` : where;
    return { content, subtitle, note: series.description };
  };
  const load = (ask) => ask("fetch_rl_env_float_series_buckets", request);
  return panel.show({ title: series.metric, depends: [names, position, state.step], load, draw });
}

/** Keeps the place: the episode under the RL step, or the RL step in which the episode began. */
async function switchAxis(by, { run, axis, environment, episodes }) {
  const episode = episodes.get(environment);
  if (by === axis.key) return;
  if (by === "episode") return go({ by: null, episode, step: null });
  const request = { run, environments: [environment], x_range: range(AXES.episode, episode, episode), max_episodes: 1 };
  const frame = await call("fetch_rl_episodes", request).catch(() => null);
  go({ by, rlstep: frame && column(frame, "first_rl_step")[0], step: null });
}

export function stepsView() {
  const [picker, data] = [environmentPicker(), dataToggle()];
  const search = textBox("Series", "Part of a name", (value) => go({ search: value }));
  let slice;
  const along = toggle("Scrub by", { episode: "Episode", rl_step: "RL step" }, (by) => switchAxis(by, slice), {
    showLabel: false,
  });
  const scrub = scrubber((to) => go(slice.move(to), { replace: true }), { leading: along });
  const [history, facts, points] = [historyPanel(), factsPanel(), stepTable()];
  const [charts, note] = [h("div.charts.filled"), h("div")];
  const panels = new Map();
  const sides = [
    h("div.stack", {}, history.element, charts, note),
    h("div.stack.side", {}, facts.element, points.element),
  ];
  search.classList.remove("wide");

  return {
    element: h(
      "div.view",
      {},
      h("div.toolbar", {}, picker, search, data),
      h("div.panel", {}, scrub),
      h("div.split.narrow", {}, sides),
    ),
    keys: scrub.keys,
    update: newestOnly(async (state, run) => {
      slice = await locate(state, run);
      const { metrics, matching } = slice;
      picker.update(run, slice.names);
      data.update(run);
      search.set(state.search);
      search.hidden = !slice.hasChoiceOfMetrics && !state.search;
      along.set(slice.axis.key);
      scrub.set({ axis: slice.axis, position: slice.held, latest: slice.latest });
      for (const { id } of metrics) if (!panels.has(id)) panels.set(id, new Panel("steps"));
      const elements = metrics.map(({ id }) => panels.get(id).element);
      if (elements.length !== charts.children.length || elements.some((each, index) => each !== charts.children[index]))
        fill(charts, elements);
      points.element.hidden = !metrics.length;
      fill(
        note,
        !metrics.length &&
          notice(
            "No per-step series to show",
            state.search ? "Clear the search." : "Log some with log_rl_environment_step, or scrub by RL step.",
          ),
        matching.length > metrics.length &&
          notice(`${matching.length - metrics.length} more series`, "Search by name to see them."),
      );
      await Promise.all([
        ...metrics.map((series) => showChart(panels.get(series.id), series, state, run, slice)),
        facts.update(run, slice),
        metrics.length && points.update(state, run, slice),
        history.update(state, run, slice),
      ]);
    }),
  };
}
