// The attribute and summary columns that a user can add to a table. Each has a key, which is how the URL names it.

import { column as valuesOf } from "./api.js";
import { attribute, equals, pathsIn, summary } from "./selectors.js";

// More columns of attributes would push a table's numbers out of sight.
const [USUAL_ATTRIBUTES, MOST_NAMED] = [2, 4];

export const attributeColumn = (path, label = path) => ({ key: `attr:${path}`, label, path, text: attribute(path) });

export function summaryColumn(series, fn) {
  const label = series.scale === "EPISODE" && fn === "avg" ? series.title : `${series.title} · ${fn}`;
  return { key: `${fn}:${series.id}`, label, text: summary(series, fn) };
}

const FUNCTIONS_OFFERED = {
  EPISODE: ["avg", "sum", "min", "max"],
  ENVIRONMENT_STEP: ["avg", "sum", "min", "max", "std", "count"],
};

export const offeredColumns = (paths, metrics, functions = FUNCTIONS_OFFERED) => [
  ...paths.map((path) => attributeColumn(path)),
  ...metrics.flatMap((series) => (functions[series.scale] ?? []).map((fn) => summaryColumn(series, fn))),
];

/** Sets the checklist, and gives the arguments that fetch the chosen columns and a way to read them from the frame. */
export function chooseColumns(checklist, offered, keys, leading = []) {
  checklist.set(
    keys,
    offered.map(({ key, label }) => ({ value: key, label })),
  );
  const chosen = keys.map((key) => offered.find((column) => column.key === key)).filter(Boolean);
  const columns = [...leading, ...chosen.filter(({ key }) => !leading.some((column) => column.key === key))];
  const attributes = columns.filter(({ path, isFixed }) => path != null && !isFixed);
  const summaries = columns.filter(({ path }) => path == null);
  // By position, since a frame ends with its attributes and then its summaries, whatever they are called.
  const inFrame = [...attributes, ...summaries];
  return {
    columns,
    arguments: {
      attributes: attributes.length ? attributes.map(({ path }) => path) : undefined,
      series_summaries: summaries.length ? summaries.map(({ text }) => text) : undefined,
    },
    read: (frame) =>
      columns.map((column) => {
        const shown = { label: column.label, sort: column.key, bar: leading.includes(column) };
        if (column.isFixed) return { ...shown, values: valuesOf(frame, column.path) };
        const { values, kind } = frame.columns.at(inFrame.indexOf(column) - inFrame.length);
        if (column.path == null) return { ...shown, values };
        return { ...shown, values, isVerbatim: true, condition: (value) => equals(column.path, value, kind) };
      }),
  };
}

/** The state's ordering if it names one of `columns`, else that by `fallback`, ascending. */
export function ordering(state, columns, fallback) {
  const named = columns.find(({ key }) => key === state.sort);
  const column = named ?? fallback;
  const descending = Boolean(named) && state.order === "desc";
  return column && { key: column.key, descending, text: `${column.text} ${descending ? "DESC" : "ASC"}` };
}

/** The attributes that these conditions name, the run's first few others, and the episode's length. */
export function usualColumns(run, conditions = []) {
  const all = pathsOf(run);
  const named = new Set(conditions.flatMap(pathsIn).filter((path) => all.includes(path)));
  const paths = [...new Set([...named, ...all])].slice(0, Math.max(USUAL_ATTRIBUTES, Math.min(named.size, MOST_NAMED)));
  // In the run's order, so that a column does not move when a finding arrives.
  const keys = all.filter((path) => paths.includes(path)).map((path) => attributeColumn(path).key);
  return [...keys, "avg:EPISODE:episode_length"];
}

export const pathsOf = (run) => run.attributes.map(({ path }) => path);

export const runColumns = (run, metrics = run.metrics) => offeredColumns(pathsOf(run), metrics);
