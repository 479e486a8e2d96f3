// Tables, and the footer that pages them.

import { button, h } from "../dom.js";
import { aligned, integer, shortNames, text, verbatim } from "../format.js";
import { narrow } from "../navigation.js";
import { go } from "../state.js";

const LONGEST_TEXT = 28;

/**
 * A column is {label, values} and optionally {cell(row, text), sort, bar, isVerbatim, condition(value)}. `sort` is the
 * key that its header puts in the URL, `bar` draws each value's size, and a click on a value filters by its
 * `condition`. `open(row)` makes rows clickable. `keys` name the rows, so that the focus follows one that moves.
 */
export function table(columns, rows, { order, open, marked, keys = columns[0].values } = {}) {
  const numeric = columns.map(({ values }) => rows.some((row) => typeof values?.[row] === "number"));
  const formats = columns.map(({ values, isVerbatim }) =>
    formatOf(
      rows.map((row) => values?.[row]),
      isVerbatim,
    ),
  );
  const bars = columns.map(({ bar, values }) => bar && barScale(rows.map((row) => values[row])));

  const heading = ({ label, sort }, index) => {
    const direction = sort && order?.key === sort ? (order.descending ? "descending" : "ascending") : null;
    const flip = () => go({ sort, order: direction === "ascending" ? "desc" : "asc", page: null });
    const properties = { "aria-sort": direction, scope: "col", title: label.textContent ?? label };
    return h(numeric[index] ? "th.number" : "th", properties, sort ? button(label, flip) : label);
  };
  const cell = (row) => (column, index) => {
    const value = column.values?.[row];
    const condition = value != null && column.condition?.(value);
    const shown = column.cell ? column.cell(row, formats[index](value)) : formats[index](value);
    const filter =
      condition && button(shown, () => narrow(condition), { className: "value", title: `Filter: ${condition}` });
    const element = h("td", { title: value == null ? null : String(value) }, filter || shown);
    element.classList.toggle("number", numeric[index]);
    element.classList.toggle("missing", value == null && !column.cell);
    element.classList.toggle("non-finite", typeof value === "number" && !Number.isFinite(value));
    if (bars[index] && Number.isFinite(value)) {
      element.classList.add("bar");
      element.style.setProperty("--share", `${bars[index](value)}%`);
    }
    return element;
  };
  const line = (row) => {
    const opening = open && {
      tabIndex: 0,
      onclick: ({ target }) => !target.closest("a, input, button, label") && open(row),
      onkeydown: ({ key, target }) => key === "Enter" && target.matches("tr") && open(row),
    };
    const properties = { "aria-current": row === marked ? "true" : null, "data-key": keys?.[row], ...opening };
    return h("tr", properties, columns.map(cell(row)));
  };
  const head = h("thead", {}, h("tr", {}, columns.map(heading)));
  return h("div.scroller", {}, h("table", {}, head, h("tbody", {}, rows.map(line))));
}

function formatOf(values, isVerbatim) {
  const short = shortNames(
    values.filter((value) => typeof value === "string"),
    LONGEST_TEXT,
  );
  const format = isVerbatim ? verbatim : aligned(values);
  return (value) => short.get(value) ?? format(value);
}

/** A check box that `showTicks` keeps up to date, so that a tick never has to redraw the table under the mouse. */
export const tickBox = (key, label, onchange) =>
  h(
    "label.tick",
    {},
    h("input", {
      type: "checkbox",
      "aria-label": label,
      tickKey: key,
      onchange: ({ target }) => onchange(target.checked),
    }),
  );

export function showTicks(element, isTicked) {
  for (const box of element.querySelectorAll(".tick input")) box.checked = isTicked(box.tickKey);
}

function barScale(values) {
  const finite = values.filter(Number.isFinite);
  const [low, high] = [Math.min(0, ...finite), Math.max(0, ...finite)];
  return (value) => (high > low ? (100 * (value - low)) / (high - low) : 0);
}

export function pager(page, size, total, turn = (to) => go({ page: to || null }), ...extras) {
  const last = Math.max(0, Math.ceil(total / size) - 1);
  const shown = page > last ? "None" : `${integer(page * size + 1)}–${integer(Math.min(total, (page + 1) * size))}`;
  return h(
    "footer.pager",
    {},
    extras,
    h("span.shown", {}, `${shown} of ${integer(total)}`),
    button("‹", () => turn(Math.min(last, page - 1)), { disabled: page === 0, "aria-label": "Previous page" }),
    button("›", () => turn(page + 1), { disabled: page >= last, "aria-label": "Next page" }),
  );
}

export const statusPill = (status) => h("span.status", { "data-status": status }, status);

/** A two-column list of names and values. */
export const facts = (entries) =>
  h(
    "dl.facts",
    {},
    entries.map(([name, value]) => [
      h("dt", { title: name }, name),
      h("dd", {}, Array.isArray(value) ? text(value) : String(value)),
    ]),
  );
