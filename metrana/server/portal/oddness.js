// How far each environment strays from the others.

const MAD_TO_SIGMA = 1.4826;
const MEAN_DEVIATION_TO_SIGMA = 1.2533;

function median(values) {
  const sorted = Float64Array.from(values).sort();
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/** The middle and the spread of one bucket, by measures that the odd ones themselves cannot move much. */
function norm(values) {
  const middle = median(values);
  const distances = values.map((value) => Math.abs(value - middle));
  const meanDistance = distances.reduce((total, distance) => total + distance, 0) / distances.length;
  // Where most environments agree exactly, the median distance is 0 and says nothing.
  return { middle, spread: Math.max(MAD_TO_SIGMA * median(distances), (MEAN_DEVIATION_TO_SIGMA * meanDistance) / 2) };
}

/**
 * Gives each row, whose `cells` are {bucket, value}, a `score`, and each cell its bucket's `middle` and a `deviation`
 * from it in robust standard deviations. A lasting offset and a single large one both score high.
 */
export function judge(rows) {
  const buckets = [];
  for (const { cells } of rows) {
    for (const { bucket, value } of cells) if (Number.isFinite(value)) (buckets[bucket] ??= []).push(value);
  }
  const norms = buckets.map(norm);
  for (const row of rows) {
    let [total, largest] = [0, 0];
    for (const cell of row.cells) {
      const { middle, spread } = norms[cell.bucket] ?? {};
      cell.middle = middle;
      cell.deviation = Number.isFinite(cell.value) ? (cell.value - middle) / spread || 0 : Infinity;
      if (cell.nonFinite) cell.deviation = Infinity;
      total += cell.deviation;
      largest = Math.max(largest, Math.abs(cell.deviation));
    }
    row.score = Math.max(largest, Math.abs(total) / Math.sqrt(row.cells.length));
  }
}
