// Where a run logged NaN or an infinity.

import { call, column, rowNumbers } from "../api.js";
import { button, fill, h } from "../dom.js";
import { count, integer, number } from "../format.js";
import { openEpisode, openRlStep } from "../navigation.js";
import { selector } from "../selectors.js";
import { go } from "../state.js";

const MOST_POINTS = 1000;
const FIELDS = ["environment_id", "series", "episode", "env_step", "rl_step", "value"];

export async function nonFinitePoints(run, series) {
  const frame = await call("find_non_finite", {
    run: run.name,
    series: series && selector(series),
    max_rows: MOST_POINTS,
  });
  return rowNumbers(frame).map((row) => Object.fromEntries(FIELDS.map((name) => [name, column(frame, name)[row]])));
}

function open({ environment_id: environment, series, episode, env_step: step, rl_step: rlStep }) {
  if (environment == null) return go({ view: "metrics", search: series.split("{")[0] });
  if (episode == null) openRlStep(environment, rlStep);
  else openEpisode(environment, episode, step);
  go({ data: /[{,]evaluation=true[,}]/.test(series) ? "evaluation" : null }, { replace: true });
}

export function nonFiniteBanner() {
  const element = h("div.banner", { hidden: true, role: "status" });
  element.update = async (run) => {
    const points = await nonFinitePoints(run).catch(() => []);
    element.hidden = !points.length;
    if (!points.length) return;
    const [first] = points;
    const place = [
      ["episode", first.episode],
      ["step", first.env_step],
      ["RL step", first.rl_step],
    ].filter(([, at]) => at != null);
    const where = [first.environment_id, ...place.map(([noun, at]) => `${noun} ${integer(at)}`)]
      .filter(Boolean)
      .join(", ");
    const total = `${points.length === MOST_POINTS ? "At least " : ""}${count(points.length, "non-finite point")}.`;
    const sentence = `The first: ${first.series} was ${number(first.value ?? NaN)} in ${where}.`;
    fill(
      element,
      h("strong", {}, total),
      h("span", {}, sentence),
      button("Show it", () => open(first)),
    );
  };
  return element;
}
