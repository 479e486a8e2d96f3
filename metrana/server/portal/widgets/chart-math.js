// Smoothing and ranges of charts.

// An outlier lies further outside the middle 90% of the values than this share of their spread.
const REACH = 0.5;

/** An exponential moving average, corrected for its start. Gaps stay gaps. */
export function smoothed(values, weight) {
  let [total, mass] = [0, 0];
  return values.map((value) => {
    if (!Number.isFinite(value)) return value;
    total = weight * total + (1 - weight) * value;
    mass = weight * mass + (1 - weight);
    return total / mass;
  });
}

export const wholeRange = (values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));

/** The least and the greatest of the values that are not outliers. */
export function usualRange(values) {
  const sorted = Float64Array.from(values).sort();
  const tail = sorted.length < 5 ? 0 : Math.max(1, Math.floor(0.05 * sorted.length));
  const [low, high] = [sorted[tail], sorted.at(-1 - tail)];
  const reach = REACH * (high - low);
  return [sorted.find((value) => value >= low - reach), sorted.findLast((value) => value <= high + reach)];
}

/** Round values for a logarithmic axis. */
export function logTicks(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const decades = Math.log10(high) - Math.log10(low);
  const digits = decades > 2.5 ? [1] : decades > 0.8 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 6, 7, 8, 9];
  const ticks = [];
  for (let power = first; power <= last; power += Math.max(1, Math.ceil(decades / 6))) {
    ticks.push(...digits.map((digit) => Number(`${digit}e${power}`)));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}
