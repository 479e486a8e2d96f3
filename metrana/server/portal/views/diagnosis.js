// What is wrong with a run: the findings, each with links to its evidence; the timeline; and what was not checked.

import { call, column, records, rowNumbers } from "../api.js";
import { h, notice } from "../dom.js";
import { capitalised, count, listed, span } from "../format.js";
import { curvePanel } from "../panels/curve.js";
import { evidenceOf } from "../panels/evidence.js";
import { diagnose, diagnosisOf, timelineOf } from "../panels/leads.js";
import { nonFiniteBanner } from "../panels/non-finite.js";
import { choices, loadRun } from "../run.js";
import { Panel } from "../widgets/panel.js";
import { table } from "../widgets/table.js";

const WAITING = "Examining the run…";
// A click on the curve leads to Episodes, where nothing that was chosen earlier may hide what it shows.
const AFRESH = { view: "episodes", series: null, fn: null, filter: null, group: null, axis: null, data: null };

const inWords = (check) => capitalised(check.replaceAll("_", " "));

/** Advice names a call between backticks. */
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

function findingCard(finding, run, runLevel) {
  const { check, severity, from_rl_step: first, to_rl_step: last, subject, text, advice } = finding;
  const links = evidenceOf(finding, [first, last], run, runLevel).map(([label, href]) =>
    h("a", { href }, `${label} ›`),
  );
  const heading = [
    h("span.severity", {}, capitalised(severity)),
    h("h3", {}, inWords(check)),
    h("code", {}, subject),
    h("span.when", {}, span("RL step", first, last)),
  ];
  return h(
    "article.cause",
    { "data-severity": severity, "data-key": `${check} ${subject}` },
    h("header", {}, heading),
    h("p", {}, text),
    advice && h("p.advice", {}, h("b", {}, "Try: "), withCode(advice)),
    h("nav", { "aria-label": "Evidence" }, links),
  );
}

function drawFindings({ findings, unchecked, against, sampled }, run, runLevel) {
  const rows = records(findings);
  const faults = rows.filter(({ severity }) => severity === "fault").length;
  const tallies = [faults > 0 && count(faults, "fault"), rows.length > faults && count(rows.length - faults, "notice")];
  const lacking = unchecked.length ? ` ${count(unchecked.length, "check")} lacked data.` : "";
  const lead = rows.length
    ? "If it did badly all the same, the first notice is the best lead."
    : "Nor is anything worth a notice.";
  const verdict = !faults && h("p.verdict", {}, h("strong", {}, "No fault found."), ` ${lead}${lacking}`);
  return {
    subtitle: tallies.filter(Boolean).join(", "),
    note: [
      run.status === "running" && "The run is training, so its newest RL steps may not have been examined yet.",
      against.length > 0 && `Compared with ${listed(against, 6)}.`,
      sampled < 1 && `From a sample of ${Number((100 * sampled).toPrecision(2))}% of the episodes.`,
    ],
    content: h(
      "div.causes",
      {},
      verdict,
      rows.map((finding) => findingCard(finding, run, runLevel)),
    ),
  };
}

/** A column whose texts are shown whole. */
function prose(frame, name, label, worded = (text) => text) {
  const values = column(frame, name);
  return { label, values, cell: (row) => h("span.prose", {}, worded(values[row])) };
}

function drawTimeline({ timeline }, run, runLevel) {
  if (!timeline.length)
    return {
      content: notice("Nothing happened", "No series changed its level, and no event was logged."),
      warnings: [],
    };
  const events = records(timeline);
  const open = (row) => {
    const [link] = evidenceOf(events[row], [events[row].rl_step, events[row].rl_step], run, runLevel);
    if (link) location.hash = link[1];
  };
  const columns = [{ label: "RL step", values: column(timeline, "rl_step") }, prose(timeline, "text", "what happened")];
  const keys = events.map(({ text }) => text);
  return {
    subtitle: "marked ◆ on each curve",
    content: table(columns, rowNumbers(timeline), { open, keys }),
    warnings: [],
  };
}

function drawUnchecked({ unchecked }) {
  if (!unchecked.length) return { content: notice("Every check had its data"), warnings: [] };
  const columns = [prose(unchecked, "check", "check", inWords), prose(unchecked, "text", "what it needs")];
  return { subtitle: "for lack of data", content: table(columns, rowNumbers(unchecked)), warnings: [] };
}

export function diagnosisView() {
  const [banner, curve] = [nonFiniteBanner(), curvePanel("episode", 260, AFRESH)];
  const parts = [
    [new Panel("findings"), "Findings", "findings", drawFindings],
    [new Panel("timeline"), "Timeline", "timeline", drawTimeline],
    [new Panel("unchecked"), "Not checked", "unchecked", drawUnchecked],
  ];
  const [findings, timeline, unchecked] = parts.map(([{ element }]) => element);
  const columns = [h("div.stack", {}, findings, curve.element), h("div.stack", {}, timeline, unchecked)];
  return {
    element: h("div.view.diagnosis", {}, banner, h("div.split.narrow", {}, columns)),
    async update(state, survey) {
      // It is about the whole run, whatever the other views have chosen.
      const whole = {
        run: state.run,
        // The findings' figures are means, and a median can hide the fall that they tell of.
        band: state.band ?? "range",
        ...(state.axis !== "episode" && { from: state.from, to: state.to }),
      };
      const run = await loadRun(whole, survey);
      const episodic = run.metrics.filter((each) => each.episodic && each.scale === "EPISODE");
      const fetched = diagnosisOf(run);
      const beside = async () => {
        const listings = [undefined, "system/"].map((prefixes) =>
          call("list_metric_definitions", { runs: [run.name], prefixes }),
        );
        return (await Promise.all(listings)).flatMap(({ value }) => value.map(({ metric_name: name }) => name));
      };
      const show = ([panel, title, part, draw]) =>
        panel.show({
          title,
          fetched,
          waiting: WAITING,
          table: [part],
          beside,
          draw: ({ value }, names) => draw(value, run, names),
        });
      const leads = { changes: [], timeline: timelineOf(run) };
      curve.element.hidden = !episodic.length;
      diagnose(run);
      await Promise.all([
        ...parts.map(show),
        episodic.length && curve.update(whole, run, choices(whole, run, episodic), leads),
        banner.update(run),
      ]);
    },
  };
}
