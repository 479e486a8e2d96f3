// The table of runs. The database filters, sorts and pages.

import { column, rowNumbers } from "../api.js";
import { attributeColumn, chooseColumns, offeredColumns, ordering } from "../columns.js";
import { button, dialog, fill, h, notice, swatch } from "../dom.js";
import { count, integer, moment } from "../format.js";
import { mixingNote } from "../labels.js";
import { allOf, among, equals } from "../selectors.js";
import { current, freshLink, go, refresh } from "../state.js";
import { checklist } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { pager, showTicks, statusPill, table, tickBox } from "../widgets/table.js";
import { isLowerBetter } from "./scores.js";
import { tick, tickAll, tickNone, tickedAmong } from "./ticked.js";
import { diagnoser, isDiagnosed, verdictOn } from "./verdicts.js";

const PAGE = 25;
const MOST_DIAGNOSED_UNASKED = 50; // for a CSV. More would keep it waiting longer; fewer would ask more often.
const FIELDS = Object.fromEntries(
  ["name", "status", "experiment", "created_at"].map((name) => [name, attributeColumn(`sys/${name}`)]),
);
const FUNCTIONS = { EPISODE: ["final", "best"], ML_STEP: ["last", "min", "max", "avg", "final", "best"] };
const ANNOTATIONS = ["sys/owner", "sys/tags", "sys/notes"];
const FAULTS = { value: "faults", label: "faults" };
const DIFF = "sys/git/diff"; // up to a megabyte for each run

function usualColumns({ scored, series, swept, groupBy, hasLargeRun }) {
  // `best` is the highest tenth. That is no merit in a loss, and takes reading all ten.
  const scores = scored ? (isLowerBetter(scored) || hasLargeRun ? ["final"] : FUNCTIONS.EPISODE) : [];
  return [
    FAULTS.value,
    ...scores.map((fn) => `${fn}:${scored.id}`),
    ...(series?.scale === "ML_STEP" ? [`final:${series.id}`] : []),
    "max:ML_STEP:total_env_steps",
    ...[...new Set([groupBy, ...swept, ...ANNOTATIONS])].filter(Boolean).map((path) => attributeColumn(path).key),
  ];
}

/** Resolves to the CSV's further arguments, or to null if the user would rather not have it. */
function chooseFaults(runs) {
  const waiting = runs.filter((run) => !run.isSibling && !isDiagnosed(run)).length;
  if (waiting <= MOST_DIAGNOSED_UNASKED) return {};
  return new Promise((resolve) => {
    const choice = (label, include_faults) =>
      button(label, () => {
        resolve({ include_faults });
        box.close();
      });
    const box = dialog(
      "Download the table",
      h("p", {}, `For the faults, ${count(waiting, "run")} must still be diagnosed. That may take minutes.`),
      h("div.chips", {}, choice("Without faults", false), choice("With faults", true)),
    );
    box.addEventListener("close", () => resolve(null));
  });
}

export function runTable() {
  let latest = { candidates: [], matching: [], elsewhere: [], byName: new Map(), colors: new Map() };
  let [shown, showsFaults] = [[], true];
  const flag = (label, key, title) =>
    button(label, () => go({ [key]: current()[key] ? null : 1, page: null }), { title });
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const faulty = flag(
    "Faults",
    "faults",
    "Diagnose every run that matches, and list only those with a fault or an odd seed",
  );
  const siblings = flag("Siblings", "siblings", "Also list the runs that hold rewound or displaced data");
  const ticking = [button("Tick all", () => tickAll(latest)), button("Tick none", tickNone)];
  const panel = new Panel("runs", { tools: [...ticking, faulty, siblings, menu] });
  const diagnose = diagnoser(panel.element, (changesList) =>
    changesList && current().faults ? refresh() : showVerdicts(),
  );

  function describe() {
    const { candidates, total } = latest;
    const ticked = tickedAmong(latest);
    const unlisted = ticked.filter((run) => latest.elsewhere.includes(run)).length;
    const seeds = candidates.filter(({ isSibling }) => !isSibling);
    const parts = [
      `${integer(ticked.length - unlisted)} of ${count(total, "run")} ticked`,
      unlisted > 0 && `, and ${integer(unlisted)} not listed`,
      current().faults && `; ${integer(seeds.filter(isDiagnosed).length)} of ${integer(seeds.length)} diagnosed`,
    ];
    panel.describe(parts.filter(Boolean).join(""));
  }

  // Verdicts, ticks and colours change in place, since a redraw would swallow the next click.
  function showVerdicts() {
    for (const cell of panel.element.querySelectorAll(".run-verdict")) {
      const { kind, parts, title } = verdictOn(cell.run);
      if (cell.dataset.kind !== kind || cell.title !== title) Object.assign(fill(cell, parts), { title });
      cell.dataset.kind = kind;
    }
    describe();
  }

  panel.showTicked = (surveyed = latest) => {
    latest = surveyed;
    const ticked = new Set(tickedAmong(latest).map(({ key }) => key));
    const lineOf = new Map([...(latest.groups ?? [])].flatMap(([group, names]) => names.map((name) => [name, group])));
    showTicks(panel.element, (key) => ticked.has(key));
    for (const each of panel.element.querySelectorAll(".swatch"))
      each.style.background = latest.colors.get(latest.groups ? lineOf.get(each.run) : each.run) ?? "transparent";
    showVerdicts();
  };

  panel.diagnose = () => diagnose(current().faults ? latest.candidates : showsFaults ? shown : []);

  panel.update = async (state, surveyed) => {
    const { attributes, listed, listing, matching, scored } = surveyed;
    const paths = attributes.map(({ path }) => path).filter((path) => path !== DIFF);
    const offered = offeredColumns(paths, listed, FUNCTIONS).map((each) =>
      each.path
        ? { ...each, label: each.path.replace(ANNOTATIONS.includes(each.path) ? "sys/" : /^config\//, "") }
        : each,
    );
    const keys = state.column ?? usualColumns(surveyed);
    const picked = chooseColumns({ set: (chosen, options) => menu.set(chosen, [FAULTS, ...options]) }, offered, keys);
    showsFaults = Boolean(state.faults) || keys.includes(FAULTS.value);
    const order = ordering(state, [...Object.values(FIELDS), ...picked.columns]);
    const page = state.page ?? 0;
    const suspects = matching.map(({ name }) => name);
    const request = {
      ...listing,
      filter: allOf(listing.filter, state.faults && among("sys/name", suspects.length ? suspects : [""])),
      order_by: order?.text,
      ...picked.arguments,
      max_runs: PAGE,
      skip: page * PAGE,
    };
    siblings.ariaPressed = String(Boolean(state.siblings));
    faulty.ariaPressed = String(Boolean(state.faults));

    const draw = (frame) => {
      const names = column(frame, "name");
      // A run that began a moment ago has no key until the next look at the store.
      const runs = names.map((name) => surveyed.byName.get(name) ?? { name, key: name });
      shown = runs;
      if (!frame.attrs.total_count)
        return {
          content: state.faults
            ? notice("No fault found so far", "Each run's own diagnosis says what it could not check.")
            : notice("No run matches", "Loosen the search or the filter."),
        };
      const address = (row, view) => freshLink({ run: names[row], view, label: current().label });
      const field = (name, label = name) => ({ label, sort: FIELDS[name].key, values: column(frame, name) });
      const filtering = (name) => ({ ...field(name), condition: (value) => equals(`sys/${name}`, value) });
      const nameCell = (row, name) => [
        tickBox(runs[row].key, `Compare ${names[row]}`, (isTicked) => tick(latest, runs[row].key, isTicked)),
        Object.assign(swatch("transparent"), { run: names[row] }),
        h("a", { href: address(row) }, name),
      ];
      const verdictCell = (row) => h("a.run-verdict", { href: address(row, "diagnosis"), run: runs[row] });
      const columns = [
        { ...field("name", "run"), cell: nameCell },
        { ...filtering("status"), cell: (_, status) => statusPill(status) },
        ...(showsFaults ? [{ label: FAULTS.label, cell: verdictCell }] : []),
        filtering("experiment"),
        { ...field("created_at", "started"), cell: (row) => moment(column(frame, "created_at")[row]) },
        ...picked.read(frame),
      ];
      const open = (row) => (location.hash = address(row));
      return {
        content: [
          table(columns, rowNumbers(frame), { order, open, keys: runs.map(({ key }) => key) }),
          pager(page, PAGE, frame.attrs.total_count),
        ],
        note: scored && mixingNote(scored, `Where a run has them, ${scored.title} is pooled`),
      };
    };
    await panel.show({
      title: "Runs",
      depends: [order, state.label, scored?.mixed, matching.length, matching[0]?.key],
      call: ["fetch_runs", request, showsFaults ? { deferred: { include_faults: true } } : {}],
      csv: async () => {
        const choice = showsFaults ? await chooseFaults(latest.matching) : {};
        return choice && { attributes: paths, ...choice };
      },
      draw,
    });
    panel.showTicked();
  };
  return panel;
}
