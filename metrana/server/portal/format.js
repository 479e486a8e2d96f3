// Numbers and other values as text.

export const integer = (value) => value.toLocaleString("en-US");

export function number(value, digits = 5) {
  if (value == null) return "–";
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "+∞" : "-∞";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 2).replace(/\.?0+e/, "e");
  if (size >= 10 ** (digits - 1)) return integer(Math.round(value));
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

/** Labels for an axis: short, unless that would make two of them alike. */
export function ticks(values) {
  const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumFractionDigits: 2 });
  const labels = values.map((value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? compact(value) : number(value)));
  return new Set(labels).size === labels.length ? labels : values.map((value) => number(value, 12));
}

export function text(value) {
  if (value == null || typeof value === "number") return number(value);
  return Array.isArray(value) ? value.join(", ") : String(value);
}

export const count = (n, noun) => `${integer(n)} ${noun}${n === 1 ? "" : "s"}`;

export const span = (noun, first, last = first) =>
  last > first ? `${noun}s ${integer(first)}–${integer(last)}` : `${noun} ${integer(first)}`;

export const capitalised = (words) => words[0].toUpperCase() + words.slice(1);

export const moment = (iso) => new Date(iso).toLocaleString("sv-SE", { dateStyle: "short", timeStyle: "short" });

export const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;
