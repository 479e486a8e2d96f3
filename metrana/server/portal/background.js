// Slow work, such as the search for changes, that a view does not wait for. Each result redraws the page.

import { refresh } from "./state.js";

// While a run is being written, the work is repeated only after this many times as long as it took.
const REST_FACTOR = 10;
const pending = [];

/** The page's body says what is under way, for tests and benchmarks. */
function announce() {
  Object.assign(document.body.dataset, { pending: pending.length > 0, work: pending.join(" ") });
}

/** Holds the result of one question at a time. A question is [method, arguments] about a run. */
export function inBackground(name) {
  let [job, timer] = [null, null];
  // A result may stand while the run grows, but not once a rewind has taken its data away.
  const keyOf = (run, question) => JSON.stringify([run.uid, run.rewinds, question]);

  async function start(own, run, work) {
    const started = performance.now();
    Object.assign(own, { stamp: run.stamp, restsUntil: Infinity });
    pending.push(name);
    announce();
    own.result = await work().then(
      (value) => ({ value }),
      (error) => ({ error }),
    );
    own.restsUntil = performance.now() + REST_FACTOR * (performance.now() - started);
    if (own.result.error?.passing) own.stamp = null;
    if (job === own) refresh();
    pending.splice(pending.indexOf(name), 1);
    announce();
  }

  return {
    /** The latest {value} or {error}, or null while there is none. */
    latest: (run, question) => (job?.key === keyOf(run, question) ? job.result : null),

    /** Starts `work` if the result is missing, or older than the run's data. */
    renew(run, question, work) {
      if (job?.key !== keyOf(run, question)) job = { key: keyOf(run, question), result: null, restsUntil: 0 };
      clearTimeout(timer);
      if (job.stamp === run.stamp || job.restsUntil === Infinity) return;
      const rest = run.status === "running" || job.result?.error ? job.restsUntil - performance.now() : 0;
      if (rest <= 0) start(job, run, work);
      else timer = setTimeout(refresh, rest);
    },
  };
}
