// The choices that the Environments and Episodes views share.

import { button, h } from "../dom.js";
import { quoted, FUNCTIONS, attribute, label, metricOptions } from "../selectors.js";
import { go } from "../state.js";
import { select, textBox, toggle } from "../widgets/controls.js";

const NO_PLACE = { from: null, to: null, at: null, until: null, page: null };

export function dataToggle() {
  const control = toggle("Data", { training: "Training", evaluation: "Evaluation" }, (data) =>
    go({ data: data === "training" ? null : data, env: null, page: null }),
  );
  control.update = (run) => {
    control.hidden = !run.hasBothKinds;
    control.set(run.evaluation ? "evaluation" : "training");
  };
  return control;
}

function groupings(run, series) {
  const attributes = run.attributes.filter(({ kind }) => kind !== "string_set");
  return [
    { value: "", label: "Nothing" },
    ...attributes.map(({ path }) => ({ value: attribute(path), label: path, group: "Attribute" })),
    ...[...series.labelKeys].map((key) => ({ value: label(key), label: key, group: "Label" })),
    { value: attribute("environment_id"), label: "Environment" },
  ];
}

function example(run, summary) {
  const [definition] = run.attributes.filter(({ kind }) => ["string", "int", "float"].includes(kind));
  const test =
    definition && `${attribute(definition.path)} ${definition.kind === "string" ? `== ${quoted("…")}` : "> 1"}`;
  return `e.g. ${[test, `${summary} < 10`].filter(Boolean).join(" AND ")}`;
}

export function toolbar() {
  const series = select("Series", (id) => go({ series: id, page: null }));
  const fn = select("Summary", (value) => go({ fn: value, page: null }));
  const data = dataToggle();
  const axis = toggle("Along", { rl_step: "RL step", episode: "Episode" }, (value) => go({ axis: value, ...NO_PLACE }));
  const group = select("Group by", (value) => go({ group: value }));
  const filter = textBox("Filter", "", (value) => go({ filter: value, page: null }));
  const element = h("div.toolbar", {}, series, fn, data, axis, group, filter);
  element.update = (state, run, chosen, metrics = run.metrics) => {
    const options = groupings(run, chosen.series);
    // A grouping typed into the URL, such as a condition, is offered too.
    const typed = state.group && !options.some(({ value }) => value === state.group) ? [state.group] : [];
    series.set(chosen.series.id, metricOptions(metrics));
    fn.set(chosen.fn, FUNCTIONS);
    data.update(run);
    axis.set(chosen.axis.key);
    axis.hidden = !chosen.series.episodic;
    group.set(state.group ?? "", [...options, ...typed]);
    filter.set(state.filter);
    filter.querySelector("input").placeholder = example(run, chosen.summary);
  };
  return element;
}

export const zoomOut = () => button("Whole run", () => go({ from: null, to: null }), { className: "accented" });
