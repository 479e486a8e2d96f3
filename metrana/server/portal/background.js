// Slow work, such as the search for changes, that a view does not wait for.

// While a run is being written, the work is repeated only after this many times as long as it took.
const REST_FACTOR = 10;
let pending = 0;

function count(change) {
  pending += change;
  document.body.dataset.pending = String(pending > 0);
}

/**
 * Gives a function `(key, version, work)` that returns the latest {value} or {error} for that key, or null while there
 * is none, and starts `work` if that is missing or of an older version. `onarrival` hears of each new result.
 */
export function inBackground(onarrival) {
  let [job, timer] = [null, null];
  function start(own, version, work) {
    const started = performance.now();
    Object.assign(own, { version, restsUntil: Infinity });
    count(1);
    work()
      .then(
        (value) => ({ value }),
        (error) => ({ error }),
      )
      .then(async (result) => {
        const ended = performance.now();
        Object.assign(own, { result, restsUntil: ended + REST_FACTOR * (ended - started) });
        if (result.error?.passing) own.version = null;
        if (job === own) await onarrival();
      })
      .finally(() => count(-1));
  }
  return (key, version, work) => {
    if (job?.key !== key) job = { key, result: null, restsUntil: 0 };
    const rest = job.restsUntil - performance.now();
    clearTimeout(timer);
    if (job.version !== version && rest <= 0) start(job, version, work);
    else if (job.version !== version && rest < Infinity) timer = setTimeout(onarrival, rest);
    return job.result;
  };
}
