// Numbers and other values as text.

// Making a formatter takes far longer than using one.
const formatters = new Map();
const formatter = (options) => {
  const key = JSON.stringify(options);
  return formatters.get(key) ?? formatters.set(key, new Intl.NumberFormat("en-US", options)).get(key);
};
const MOMENTS = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short", timeStyle: "short" });

export const integer = formatter().format;

export function number(value, digits = 5) {
  if (value == null) return "–";
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "+∞" : "-∞";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 2).replace(/\.?0+e/, "e");
  if (size >= 10 ** (digits - 1)) return integer(Math.round(value));
  return formatter({ maximumSignificantDigits: digits }).format(value);
}

/** Formats a column's numbers with the same decimals, so that they line up, unless their sizes differ too much. */
export function aligned(values) {
  const texts = values.filter(Number.isFinite).map((value) => number(value, 4));
  const digits = Math.max(0, ...texts.map((each) => each.split(".")[1]?.length ?? 0));
  if (!digits || digits > 7 || texts.some((each) => each.includes("e"))) return text;
  const { format } = formatter({ minimumFractionDigits: digits, maximumFractionDigits: digits });
  return (value) => (Number.isFinite(value) ? format(value) : text(value));
}

/** Labels for an axis: short, unless that would make two of them alike. */
export function ticks(values) {
  const compact = formatter({ notation: "compact", maximumFractionDigits: 2 }).format;
  const least = values.some((value) => Math.abs(value) >= 1e4) ? 1e3 : 1e4;
  const short = (value) => (Math.abs(value) >= least && Math.abs(value) < 1e15 ? compact(value) : number(value));
  const shown = values.filter((value) => value != null);
  const label = new Set(shown.map(short)).size === shown.length ? short : (value) => number(value, 12);
  return values.map((value) => (value == null ? "" : label(value)));
}

export function text(value) {
  if (value == null || typeof value === "number") return number(value);
  return Array.isArray(value) ? value.join(", ") : String(value);
}

/** An attribute's value. It may be a seed or an id, so it has no separators, and a whole number all its digits. */
export const verbatim = (value) =>
  Number.isFinite(value) ? String(Number.isInteger(value) ? value : Number(value.toPrecision(5))) : text(value);

/** A number from a config, without the noise of the arithmetic that made it: 3 * 0.0001 is 0.00030000000000000003. */
export const setting = (value, digits = 12) =>
  Number.isFinite(value) && !Number.isInteger(value) ? Number(value.toPrecision(digits)) : value;

const CONTEXT = 6;
const isInWord = (letter = "") => /[\p{L}\p{N}.]/u.test(letter);

/** [name, its text from `from` on], with "…" for each stretch that does not tell it from the others. */
function withoutShared(names, from) {
  if (names.length === 1) return [[names[0], names[0].slice(from)]];
  let fork = from;
  while (names.every((name) => name[fork] === names[0][fork])) fork++;
  let start = fork;
  while (start > Math.max(from, fork - CONTEXT) && isInWord(names[0][start - 1])) start--;
  if (start - from < 3) start = from;
  const branches = new Map();
  for (const name of names) {
    let end = fork + 1;
    while (end < fork + CONTEXT && isInWord(name[end])) end++;
    const word = name.slice(start, end);
    (branches.get(word) ?? branches.set(word, []).get(word)).push(name);
  }
  return [...branches].flatMap(([word, branch]) =>
    withoutShared(branch, start + word.length).map(([name, rest]) => [
      name,
      `${start > from ? "…" : ""}${word}${rest}`,
    ]),
  );
}

/**
 * Maps each name to a text whose beginning tells it from the others, wherever in it they differ. That is the name itself
 * if its first `room` characters will do. The page cuts it where its box ends.
 */
export function shortNames(given, room) {
  const names = [...new Set(given)];
  const tellApart = (texts) => new Set(texts.map((each) => each.slice(0, room))).size === names.length;
  const byName = (texts) => new Map(names.map((name, index) => [name, texts[index]]));
  if (tellApart(names)) return byName(names);
  // One cut in the middle is the easiest to read, and more of the beginning is better than less.
  for (let end = Math.ceil(room / 3); end < room - 1; end++) {
    const head = room - end - 1;
    const cut = names.map((name) => (name.length > room ? `${name.slice(0, head)}…${name.slice(-end)}` : name));
    if (tellApart(cut)) return byName(cut);
  }
  return new Map(withoutShared(names, 0));
}

export function listed(names, most = 5) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${integer(rest)} more` : "");
}

export const count = (n, noun) => `${integer(n)} ${noun}${n === 1 ? "" : "s"}`;

export const span = (noun, first, last = first) =>
  last > first ? `${noun}s ${integer(first)}–${integer(last)}` : `${noun} ${integer(first)}`;

export const capitalised = (words) => words[0].toUpperCase() + words.slice(1);

export const moment = (iso) => MOMENTS.format(new Date(iso));

export const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;
