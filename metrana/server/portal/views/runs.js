// The project's runs, with a curve for each ticked one.

import { call, column, rowNumbers } from "../api.js";
import { attributeColumn, chooseColumns, offeredColumns, ordering } from "../columns.js";
import { h, notice, swatch } from "../dom.js";
import { moment } from "../format.js";
import { comparisonPanel } from "../panels/comparison.js";
import { metricsOf, quoted } from "../selectors.js";
import { freshLink, go } from "../state.js";
import { lineColor } from "../theme.js";
import { checklist, textBox } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { pager, table } from "../widgets/table.js";

const PAGE = 25;
const TICKED_AT_FIRST = 6;
const MOST_DIFFERENCES = 4;
const FIELDS = { name: attributeColumn("sys/name"), status: attributeColumn("sys/status") };

export const statusPill = (status) => h("span.status", { "data-status": status }, status);

/** What the ticked runs logged. Attributes that differ among them make the first columns. */
async function survey(runs) {
  if (!runs.length) return { metrics: [], paths: [], differing: [], experimentOf: new Map() };
  const [rows, rl, runLevel, ...attributes] = await Promise.all([
    call("fetch_runs", { filter: `attr(sys/name) IN [${runs.map(quoted).join(", ")}]` }),
    call("list_rl_env_metric_definitions_across_runs", { runs }),
    call("list_metric_definitions", { runs }),
    ...runs.map((run) => call("list_run_attributes", { run })),
  ]);
  const maps = attributes.map(({ value }) => new Map(value));
  const paths = [...new Set(maps.flatMap((map) => [...map.keys()]))].sort();
  const differs = (path) =>
    path.startsWith("config/") && new Set(maps.map((map) => JSON.stringify(map.get(path)))).size > 1;
  return {
    paths,
    metrics: metricsOf([...rl.value, ...runLevel.value]),
    differing: paths.filter(differs).slice(0, MOST_DIFFERENCES),
    experimentOf: new Map(rowNumbers(rows).map((row) => [column(rows, "name")[row], column(rows, "experiment")[row]])),
  };
}

function runTable(frame, state, ticked, picked, order) {
  const names = column(frame, "name");
  const address = (row) => freshLink({ view: "environments", run: names[row] });
  const nameCell = (row) => {
    const index = ticked.indexOf(names[row]);
    const flip = () =>
      go({ pick: index < 0 ? [...ticked, names[row]] : ticked.toSpliced(index, 1) }, { replace: true });
    return [
      h("input", { type: "checkbox", checked: index >= 0, onchange: flip, "aria-label": `Compare ${names[row]}` }),
      swatch(index < 0 || state.lines === "experiment" ? "transparent" : lineColor(index)),
      h("a", { href: address(row) }, names[row]),
    ];
  };
  const columns = [
    { label: "run", sort: FIELDS.name.key, values: names, cell: nameCell },
    { label: "status", sort: FIELDS.status.key, cell: (row) => statusPill(column(frame, "status")[row]) },
    { label: "experiment", values: column(frame, "experiment") },
    { label: "started", cell: (row) => moment(column(frame, "created_at")[row]) },
    ...picked.read(frame),
  ];
  return table(columns, rowNumbers(frame), { order, open: (row) => (location.hash = address(row)) });
}

export function runsView() {
  const filter = textBox("Filter", 'e.g. attr(config/lr) < 0.001 AND attr(sys/status) == "finished"', (value) =>
    go({ filter: value, page: null, pick: null }),
  );
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const [comparison, panel] = [comparisonPanel(), new Panel("runs", { tools: [menu] })];
  const content = h("div.view", {}, h("div.toolbar", {}, filter), comparison.element, panel.element);
  const empty = notice(
    "No runs in this project yet",
    "Start a training, or run ",
    h("code", {}, "metrana demo"),
    ". They will appear here.",
  );
  empty.hidden = true;

  return {
    element: h("div", {}, content, empty),
    async update(state) {
      filter.set(state.filter);
      // The table shows a faulty filter's error.
      const newest = await call("fetch_runs", { filter: state.filter, max_runs: TICKED_AT_FIRST }).catch(() => null);
      content.hidden = newest?.length === 0 && !state.filter;
      empty.hidden = !content.hidden;
      const ticked = state.pick ?? (newest ? column(newest, "name") : []);
      const { metrics, paths, differing, experimentOf } = await survey(ticked);
      const offered = offeredColumns(
        paths,
        metrics.filter(({ scale }) => scale === "ML_STEP"),
      );
      const usual = ["max:ML_STEP:total_env_steps", ...differing.map((path) => attributeColumn(path).key)];
      const picked = chooseColumns(menu, offered, state.column ?? usual);
      const order = ordering(state, [...Object.values(FIELDS), ...picked.columns]);
      const page = state.page ?? 0;
      const request = {
        filter: state.filter,
        order_by: order?.text,
        ...picked.arguments,
        max_runs: PAGE,
        skip: page * PAGE,
      };
      const draw = (frame) => ({
        content: frame.attrs.total_count
          ? [runTable(frame, state, ticked, picked, order), pager(page, PAGE, frame.attrs.total_count)]
          : notice("No run matches", "Loosen the filter."),
      });
      await Promise.all([
        panel.show({
          title: "Runs",
          depends: [ticked, order, state.lines],
          load: (ask) => ask("fetch_runs", request),
          draw,
        }),
        comparison.update(state, ticked, metrics, experimentOf),
      ]);
    },
  };
}
