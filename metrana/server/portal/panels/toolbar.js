// The choices that the Environments and Episodes views share.

import { h } from "../dom.js";
import { NO_EXPLANATION, selection } from "../navigation.js";
import { functionsFor } from "../run.js";
import { attribute, bins, label, metricOptions, quoted } from "../selectors.js";
import { go } from "../state.js";
import { select, textBox, toggle } from "../widgets/controls.js";
import { labelPicker } from "./label-picker.js";

const BINS = 4;
const NO_PLACE = { from: null, to: null, tick: null, ...selection(null, null) };

export function dataToggle() {
  const control = toggle("Data", { training: "Training", evaluation: "Evaluation" }, (data) =>
    go({
      data: data === "training" ? null : data,
      env: null,
      pin: null,
      episode: null,
      tick: null,
      page: null,
      ...NO_EXPLANATION,
    }),
  );
  control.update = (run) => {
    control.hidden = !run.hasBothKinds;
    control.set(run.evaluation ? "evaluation" : "training");
  };
  return control;
}

function groupingsOf({ path, kind }) {
  const byValue = { value: attribute(path), label: path, group: "Attribute" };
  const binned = { ...byValue, value: bins(path, BINS) };
  // A whole number may be a measure, or the id of a task.
  const ways = { string_set: [], float: [binned], int: [binned, { ...byValue, label: `${path}, each value` }] };
  return ways[kind] ?? [byValue];
}

export function groupChoice() {
  const control = select("Group by", (value) => go({ group: value, line: null }));
  control.update = (state, run, mixed = []) => {
    const options = [
      { value: "", label: "Nothing" },
      ...run.attributes.flatMap(groupingsOf),
      ...mixed.map(([key]) => ({ value: label(key), label: key, group: "Label" })),
      { value: attribute("environment_id"), label: "Environment" },
    ];
    // A grouping from a link, such as a finding's condition, is offered too.
    const linked = state.group && !options.some(({ value }) => value === state.group) ? [state.group] : [];
    control.set(state.group ?? "", [...options, ...linked]);
  };
  return control;
}

function example(run, summary) {
  const [definition] = run.attributes.filter(({ kind }) => ["string", "int", "float"].includes(kind));
  const test =
    definition && `${attribute(definition.path)} ${definition.kind === "string" ? `== ${quoted("…")}` : "> 1"}`;
  return `e.g. ${[test, `${summary} < 10`].filter(Boolean).join(" AND ")}`;
}

export function toolbar() {
  const series = select("Series", (id) => go({ series: id, page: null, ...NO_EXPLANATION }));
  const fn = select("Summary", (value) => go({ fn: value, page: null, ...NO_EXPLANATION }));
  const [data, labels] = [dataToggle(), labelPicker()];
  const axis = toggle("Along", { rl_step: "RL step", episode: "Episode" }, (value) =>
    go({ axis: value, ...NO_PLACE, ...NO_EXPLANATION }),
  );
  const group = groupChoice();
  const filter = textBox("Filter", "", (value) => go({ filter: value, page: null }));
  const element = h("div.toolbar", {}, series, fn, labels, data, axis, group, filter);
  element.update = (state, run, chosen, metrics = run.metrics) => {
    series.set(chosen.series.id, metricOptions(metrics));
    fn.set(chosen.fn, functionsFor(chosen.series));
    labels.update(run.labels, run.picked);
    data.update(run);
    axis.set(chosen.axis.key);
    axis.hidden = !chosen.series.episodic;
    group.update(state, run, chosen.series.mixed);
    filter.set(state.filter);
    filter.querySelector("input").placeholder = example(run, chosen.summary);
  };
  return element;
}
