// The episode page: inside one episode or RL step, for one environment or several overlaid.

import { call, column } from "../api.js";
import { fill, h, keepChildren, notice } from "../dom.js";
import { hasLabels, loadContents, sought } from "../episode/contents.js";
import { environmentPicker } from "../episode/environment-picker.js";
import { factsPanel, historyPanel } from "../episode/episode-facts.js";
import { fixedStepPanel } from "../episode/fixed-step.js";
import { locate, rlStepsOf } from "../episode/locating.js";
import { showMedia } from "../episode/media.js";
import { showStepChart, zoomOf } from "../episode/step-charts.js";
import { stepTable } from "../episode/step-table.js";
import { showTrace, traceCharts } from "../episode/traces.js";
import { missingTracesNote, summariesPanel } from "../episode/untraced.js";
import { NO_STEP } from "../navigation.js";
import { newestOnly } from "../newest-only.js";
import { labelPicker } from "../panels/label-picker.js";
import { diagnose } from "../panels/leads.js";
import { dataToggle } from "../panels/toolbar.js";
import { selector, withoutIndex } from "../selectors.js";
import { current, go } from "../state.js";
import { textBox, toggle } from "../widgets/controls.js";
import { Cursor } from "../widgets/cursor.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";

const MOST_CHARTS = 9;

/** A test for the components that have summaries and no trace, or null if the run has no such component. */
async function untracedComponents(state, run, traces) {
  const listed = await call("list_episode_summaries", run.scope);
  const traced = new Set(traces.map(({ name }) => name.split("{")[0]));
  const isUntraced = (name) => !traced.has(withoutIndex(name).split("{")[0]);
  const isSought = (name) => name.toLowerCase().includes((state.search ?? "").toLowerCase());
  const isWanted = (name) => isUntraced(name) && isSought(name) && hasLabels(name, run.picked);
  return column(listed, "component").some(isWanted) ? isWanted : null;
}

export function stepsView() {
  const [picker, labels, data] = [environmentPicker(), labelPicker(), dataToggle()];
  const search = textBox("Series", "Part of a name", (value) => go({ search: value }, { replace: true }), {
    asYouType: true,
  });
  let [slice, shownRun] = [];

  /** Keeps the place: the episode under the RL step, or the RL step in which the episode began. */
  async function switchAxis(by) {
    if (by === slice.axis.key) return;
    const kept = { ...NO_STEP, env: [...new Set(slice.overlaid().map(({ name }) => name))], pin: null, own: null };
    if (by === "episode") go({ ...kept, by: null, episode: slice.own.episode });
    else go({ ...kept, by, rlstep: (await rlStepsOf(shownRun, slice))?.[0] });
  }

  const along = toggle("Scrub by", { episode: "Episode", rl_step: "RL step" }, switchAxis, { showLabel: false });
  const scrub = scrubber((to) => go(slice.move(to), { replace: true }), { leading: along });
  const [history, facts, points, media] = [historyPanel(), factsPanel(), stepTable(), new Panel("media")];
  const [charts, note, cursor] = [h("div.charts.filled"), h("div"), new Cursor()];
  const [fixed, untraced, summaries] = [fixedStepPanel(), missingTracesNote(), summariesPanel()];
  const [seriesPanel, tracePanel] = [() => new Panel("steps"), () => new Panel("trace")].map((make) => {
    const made = new Map();
    return (key) => made.get(key) ?? made.set(key, make()).get(key);
  });
  const sides = [
    h("div.stack", {}, history.element, charts, untraced, summaries.element, note),
    h("div.stack.side", {}, media.element, facts.element, fixed.element, points.element),
  ];
  for (const { element } of [media, fixed, summaries]) element.hidden = true;

  return {
    element: h(
      "div.view",
      {},
      h("div.toolbar", {}, picker, search, labels, data),
      h("div.panel", {}, scrub),
      h("div.split.narrow", {}, sides),
    ),
    keys: scrub.keys,
    /** The other views go to where this one is, unless their place takes it in already. */
    async placeOnLeaving() {
      const { at, until = at, axis, episode, pin, rlstep } = current();
      if (!slice || (episode ?? pin ?? rlstep) == null) return {};
      const number = slice.own.episode;
      const [first, last] = (axis === "episode" ? [number, number] : await rlStepsOf(shownRun, slice)) ?? [];
      return last == null || (at <= last && first <= until) ? {} : { at: last, until: null };
    },
    update: newestOnly(async (state, run) => {
      const located = await locate(state, run);
      const { byEpisode, own } = located;
      const perStep = run.metrics.filter(
        ({ scale, episodic }) => scale === "ENVIRONMENT_STEP" && (episodic || !byEpisode),
      );
      const matching = sought(perStep, ({ metric }) => metric, state);
      const metrics = matching.slice(0, MOST_CHARTS);
      [slice, shownRun] = [{ ...located, selectors: metrics.map(selector) }, run];
      picker.update(run, slice);
      labels.update(run.labels, run.picked);
      data.update(run);
      search.set(state.search);
      along.set(slice.axis.key);
      scrub.set({ axis: slice.axis, position: slice.held(), latest: slice.latest });
      cursor.pin(state.step ?? null);
      points.element.hidden = !metrics.length;
      const drawing = [
        facts.update(run, slice),
        metrics.length && points.update(state, run, slice),
        history.update(state, run, slice),
      ];

      const place = byEpisode && own.episode != null && { ...run.scope, environment: own.name, episode: own.episode };
      const content = await loadContents(run, place);
      const isUntraced = place && !content.error && (await untracedComponents(state, run, content.traces));
      const traces = sought(content.traces, ({ name }) => name, state);
      const allTraced = traceCharts(traces);
      const traced = allTraced.slice(0, MOST_CHARTS);
      const seriesPanels = metrics.map(({ id }) => seriesPanel(id));
      const tracePanels = traced.map(({ title }) => tracePanel(title));
      keepChildren(
        charts,
        [...seriesPanels, ...tracePanels].map(({ element }) => element),
      );
      media.element.hidden = !content.videos.length && !content.texts.length;
      summaries.element.hidden = !isUntraced;
      fixed.element.hidden ||= !place;
      untraced.update(run, slice, content);
      const unshown = matching.length - metrics.length + allTraced.length - traced.length;
      const advice = state.search ? "Clear the search." : "This run has none here. Try scrubbing by RL step.";
      fill(
        note,
        !charts.children.length && !isUntraced && notice("No per-step series to show", advice),
        unshown > 0 && notice(`${unshown} more series and traces`, "Search by name to see them."),
        content.error && notice("No traces, text or video", content.error.message),
      );
      await Promise.all([
        ...drawing,
        ...metrics.map((series, index) => showStepChart(seriesPanels[index], series, state, run, slice, cursor)),
        ...traced.map((each, index) => showTrace(tracePanels[index], each, place, cursor, zoomOf(slice))),
        place && fixed.update(state, run, slice, matching, traces),
        isUntraced && summaries.update(place, isUntraced, [state.search, run.picked, content.traces]),
        !media.element.hidden && showMedia(media, content, place, cursor),
      ]);
      if (!byEpisode) diagnose(run);
    }),
  };
}
