// Whose a run is, its tags and notes, the code and the machine that made it, and how it differs from another.

import { ask, column, rowNumbers } from "../api.js";
import { button, h, notice } from "../dom.js";
import { moment } from "../format.js";
import { newestOnly } from "../newest-only.js";
import { differencesPanel } from "../runs/differences.js";
import { editRun } from "../runs/editor.js";
import { go, keyOf } from "../state.js";
import { select } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { facts, table } from "../widgets/table.js";

const IDENTITY = { owner: "Owner", experiment: "Experiment", created_at: "Started", description: "Description" };
const ORIGIN = {
  command: "Command",
  "git/commit": "Commit",
  "git/branch": "Branch",
  "git/dirty": "Uncommitted changes",
  host: "Host",
  user: "Account",
  job_id: "Job",
};
const VERSIONS = "sys/versions/";
const SHORT_COMMIT = 10;

const inWords = (path, value) =>
  path === "created_at" ? moment(value) : typeof value === "boolean" ? (value ? "yes" : "no") : value;

const labelled = (labels, attributes) =>
  Object.entries(labels)
    .filter(([path]) => attributes.has(`sys/${path}`))
    .map(([path, label]) => [label, inWords(path, attributes.get(`sys/${path}`))]);

function drawIdentity({ value }) {
  const attributes = new Map(value);
  const [tags, notes] = [attributes.get("sys/tags") ?? [], attributes.get("sys/notes")];
  const list = facts(labelled(IDENTITY, attributes));
  const none = () => h("span.missing", {}, "none");
  list.append(
    h("dt", {}, "Tags"),
    h("dd.tags", {}, tags.length ? tags.map((tag) => h("span.pill", {}, tag)) : none()),
    h("dt", {}, "Notes"),
    h("dd.notes", {}, notes ?? none()),
  );
  return list;
}

function drawOrigin({ value }) {
  const attributes = new Map(value);
  const versions = value.filter(([path]) => path.startsWith(VERSIONS));
  const entries = labelled(ORIGIN, attributes);
  if (versions.length)
    entries.push(["Versions", versions.map(([path, held]) => `${path.slice(VERSIONS.length)} ${held}`)]);
  if (!entries.length)
    return { content: notice("Nothing was recorded", "The run was imported, is older, or had provenance=False.") };
  const diff = attributes.get("sys/git/diff");
  return { subtitle: "at its latest start", content: [facts(entries), diff && h("pre.diff", { tabIndex: 0 }, diff)] };
}

function drawStarts(frame) {
  if (!frame.length) return { content: notice("No start was recorded") };
  const field = (name, label) => ({ label, values: column(frame, name) });
  const [times, commits, dirty] = ["timestamp", "git/commit", "git/dirty"].map((name) => column(frame, name));
  const columns = [
    { ...field("timestamp", "time"), cell: (row) => moment(times[row]) },
    { ...field("rl_step", "after RL step"), cell: (row, shown) => (column(frame, "rl_step")[row] < 0 ? "–" : shown) },
    {
      ...field("git/commit", "commit"),
      cell: (row) => (commits[row] ? commits[row].slice(0, SHORT_COMMIT) + (dirty[row] ? " + changes" : "") : "–"),
    },
    field("host", "host"),
    field("user", "account"),
    field("job_id", "job"),
    field("command", "command"),
  ].filter(({ values }) => values.some((value) => value != null));
  return {
    subtitle: frame.length > 1 ? `${frame.length}, counting resumes and ranks` : "",
    content: table(columns, rowNumbers(frame)),
  };
}

export function aboutView() {
  let shown;
  const edit = button("Edit", () => editRun(shown));
  const otherChoice = select("Compare with", (versus) => go({ versus }), { showLabel: false });
  const [identity, origin, starts] = [new Panel("about", { tools: [edit] }), new Panel("origin"), new Panel("starts")];
  const differences = differencesPanel([otherChoice]);
  const stack = (...panels) => h("div.stack", {}, ...panels.map(({ element }) => element));

  /** At first it is the run that began just before this one. */
  async function showDifferences(state, run) {
    const { runs } = (await ask("private/runs", { includeSiblings: true })).value;
    const place = runs.findIndex(({ key }) => key === keyOf(run.uid));
    const others = runs.filter((_, index) => index !== place);
    const usual = [...others.slice(place), ...others].find(({ isSibling }) => !isSibling) ?? others[0];
    const other = others.find(({ key }) => key === state.versus) ?? usual;
    differences.element.hidden = !other;
    if (!other) return;
    const options = others.map(({ key, name }) => ({ value: key, label: name }));
    otherChoice.set(other.key, options);
    await differences.update(run.name, other.name);
  }

  return {
    element: h("div.split.even.about", {}, stack(identity, origin, starts), stack(differences)),
    update: newestOnly(async (state, run) => {
      shown = run;
      edit.disabled = run.refusalToEdit != null;
      const attributes = ["list_run_attributes", { run: run.name }];
      const note = edit.disabled && `Read-only: ${run.refusalToEdit}.`;
      const draw = (answer) => ({ content: [drawIdentity(answer), note && h("p.note", {}, note)] });
      await Promise.all([
        identity.show({ title: "Run", call: attributes, depends: note, draw }),
        origin.show({ title: "Provenance", call: attributes, draw: drawOrigin }),
        starts.show({ title: "Starts", call: ["fetch_provenance", { run: run.name }], draw: drawStarts }),
        showDifferences(state, run),
      ]);
    }),
  };
}
