// What the slow searches say of a run: its diagnosis, the changes of the chosen curve, and the explanation of a range.
// A view draws what is known so far, and then lets the searches go on.

import { call, records } from "../api.js";
import { inBackground } from "../background.js";
import { capitalised } from "../format.js";
import { AXES, range, selector } from "../selectors.js";
import { go } from "../state.js";

const [diagnosis, changes, explanation] = ["diagnosis", "changes", "explanation"].map(inBackground);

function renew(search, run, [method, args]) {
  // The cost of a live refresh then does not grow with the run.
  const lag = run.status === "running" && method !== "explain" ? { may_lag: true } : {};
  search.renew(run, [method, args], () => call(method, { ...args, ...lag }));
}

const diagnosing = (run) => ["diagnose", { run: run.name }];

export const diagnosisOf = (run) => diagnosis.latest(run, diagnosing(run));

export const diagnose = (run) => renew(diagnosis, run, diagnosing(run));

function rowsOf(run, part) {
  const frame = diagnosisOf(run)?.value?.value[part];
  return frame ? records(frame) : [];
}

/** The run's events and the beginnings of its faults, as a chart by RL step marks them. */
export function timelineOf(run) {
  const onclick = () => go({ view: "diagnosis", large: null });
  const faults = rowsOf(run, "findings").filter(({ severity }) => severity === "fault");
  return [
    ...faults.map(({ from_rl_step: x, check, subject }) => ({
      x,
      text: `A fault begins: ${check.replaceAll("_", " ")}, in ${subject}.`,
      isFault: true,
    })),
    ...rowsOf(run, "timeline").map(({ rl_step: step, text }) => ({ x: Math.max(0, step), text })),
  ].map((event) => ({ ...event, onclick }));
}

export const canExplain = (run, { series, axis }) =>
  run.marksEnds && series.episodic && !series.isSummary && axis === AXES.rl_step;

const explained = ({ series, summary }) => (series.scale === "EPISODE" ? selector(series) : summary);

/** The toolbar's choices as a text. A question that was kept holds only until they change. */
export const choicesText = ({ filter, label }) => JSON.stringify([filter || null, label ?? null]);

/** The arguments of `explain`. They are the toolbar's, except after a finding was followed, which changes those. */
function whyRequest(state, run, chosen) {
  if (state.whyfrom == null || !canExplain(run, chosen)) return null;
  const isKept = state.whyseries && state.whyfor === choicesText(state);
  return {
    run: run.name,
    series: isKept ? state.whyseries : explained(chosen),
    at: range(AXES.rl_step, state.whyfrom, state.whyto),
    filter: isKept ? state.whyfilter : chosen.filter,
  };
}

/** {changes, error, why, timeline, conditions, search()} for a view of the chosen series. */
export function leadsOf(state, run, chosen) {
  const searching = ["find_changes", { ...run.scope, series: explained(chosen), filter: chosen.filter }];
  const request = whyRequest(state, run, chosen);
  const searched = canExplain(run, chosen) ? changes.latest(run, searching) : {};
  const why = request && { request, result: explanation.latest(run, ["explain", request]) };
  const listed = searched?.value ? records(searched.value) : [];
  const findings = [...(why?.result?.value?.value.findings ?? []), ...listed, ...rowsOf(run, "findings")];
  return {
    changes: listed.map(({ kind, from_rl_step: first, to_rl_step: last, text }) => ({
      first,
      last,
      text,
      label: `${capitalised(kind)}: why?`,
    })),
    error: searched?.error,
    why,
    timeline: chosen.axis === AXES.rl_step ? timelineOf(run) : [],
    // Whatever may name an attribute that matters, the most pressing first.
    conditions: [state.filter, state.group, ...findings.map(({ condition }) => condition)],
    search() {
      if (why) renew(explanation, run, ["explain", request]);
      if (canExplain(run, chosen)) renew(changes, run, searching);
      // It comes last, or it would hold up the flags.
      if (searched && why?.result !== null) diagnose(run);
    },
  };
}
