// Where a run logged NaN or an infinity.

import { call, records } from "../api.js";
import { button, h, refill } from "../dom.js";
import { count, integer, number } from "../format.js";
import { openEpisode, openRlStep, selection } from "../navigation.js";
import { selector } from "../selectors.js";
import { go } from "../state.js";

const MOST_POINTS = 1000;

export async function nonFinitePoints(run, series) {
  const frame = await call("find_non_finite", {
    run: run.name,
    series: series && selector(series),
    max_rows: MOST_POINTS,
  });
  return records(frame);
}

function show({ environment_id: environment, series, episode, env_step: step, rl_step: rlStep, step: ownStep }) {
  const at = rlStep ?? ownStep;
  if (environment == null)
    return go({ view: "metrics", find: series.split("{")[0], closed: null, axis: null, ...selection(at, null) });
  // Nothing that was chosen before may hide the point.
  const data = /[{,]evaluation=true[,}]/.test(series) ? "evaluation" : null;
  const rest = { step, lead: series, data, label: null, search: null };
  if (episode == null) openRlStep(environment, rlStep, rest);
  else openEpisode(environment, episode, rest);
}

export function nonFiniteBanner() {
  const element = h("div.banner", { hidden: true, role: "status" });
  let shown;
  element.update = async (run) => {
    const points = await nonFinitePoints(run).catch(() => []);
    // That list dates a run-level point by its own step, which may count frames.
    const firsts = points.length
      ? await call("find_first_non_finite", { run: run.name, max_rows: 1 }).catch(() => null)
      : null;
    const [first] = firsts ? records(firsts) : [];
    element.hidden = !first;
    if (!first || shown === JSON.stringify([first, points.length])) return;
    shown = JSON.stringify([first, points.length]);
    const place = [
      ["episode", first.episode],
      ["step", first.env_step ?? first.step],
      ["RL step", first.rl_step],
    ].filter(([, at]) => at != null);
    const where = [first.environment_id, ...place.map(([noun, at]) => `${noun} ${integer(at)}`)]
      .filter(Boolean)
      .join(", ");
    // Of a trace, only the first fault in each episode is listed.
    const isTrace = (point) => point.env_step != null && !run.metricNames.has(point.series.split("{")[0]);
    const isPartial = points.length === MOST_POINTS || points.some(isTrace);
    const total = `${isPartial ? "At least " : ""}${count(points.length, "non-finite point")}.`;
    const sentence = `The first: ${first.series} was ${number(first.value ?? NaN)} in ${where}.`;
    refill(
      element,
      h("span", {}, h("strong", {}, total), ` ${sentence}`),
      button("Show it", () => show(first)),
    );
  };
  return element;
}
