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

/** Formats a column's numbers with the same decimals, so that they line up, unless their sizes differ too much. */
export function aligned(values) {
  const texts = values.filter(Number.isFinite).map((value) => number(value, 4));
  const digits = Math.max(0, ...texts.map((each) => each.split(".")[1]?.length ?? 0));
  if (!digits || digits > 7 || texts.some((each) => each.includes("e"))) return text;
  const { format } = new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  return (value) => (Number.isFinite(value) ? format(value) : text(value));
}

/** Labels for an axis: short, unless that would make two of them alike. */
export function ticks(values) {
  const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumFractionDigits: 2 });
  const short = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? compact(value) : number(value));
  const shown = values.filter((value) => value != null);
  const label = new Set(shown.map(short)).size === shown.length ? short : (value) => number(value, 12);
  return values.map((value) => (value == null ? "" : label(value)));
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
