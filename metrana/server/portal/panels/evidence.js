// Where to look for what a finding or an event says.

import { labelsMeantBy, picksOf } from "../labels.js";
import { attribute, bins } from "../selectors.js";
import { freshLink } from "../state.js";

const BINS = 4;

/** A subject, such as `reward{agent=red}`, as its name and the state that picks its labels. */
function readSubject(subject, isKnown) {
  const [, name, labels = ""] = (!isKnown(subject) && /^(.*?)\{(.*)\}$/s.exec(subject)) || [null, subject];
  const pairs = labels.split(",").filter(Boolean);
  const label = pairs.filter((pair) => pair !== "evaluation=true");
  return {
    name,
    picks: { label: label.length ? label : null, data: label.length < pairs.length ? "evaluation" : null },
  };
}

/** An episode may hold several members of a set, so only a condition on one of them can split the curve. */
function groupBy({ path, kind }, subject) {
  if (["float", "int"].includes(kind)) return bins(path, BINS);
  return kind === "string_set" && subject !== path ? subject : attribute(path);
}

/**
 * [label, address] for each piece of evidence, the most telling first. `runLevel` are the names of the run's own
 * series. Each address starts afresh, so that no earlier choice can hide what it is to show.
 */
export function evidenceOf(finding, [first, last], run, runLevel) {
  const { subject, condition, series: narrowed, environment_id: environment, episode } = finding;
  const componentOf = (name) => run.components.find(({ component }) => `${name}/`.startsWith(`${component}/`));
  const isKnown = (name) => runLevel.includes(name) || run.metricNames.has(name);
  const { name, picks } = readSubject(subject ?? "", isKnown);
  if (narrowed) picks.label = picksOf(labelsMeantBy(narrowed, run.labels.labelSets));
  const address = (state) => freshLink({ run: run.name, ...picks, ...state });
  const during = { at: Math.max(0, first), until: Math.max(0, last) };
  // The episodes concerned get a line beside the rest, and fill the lists.
  const apart = condition ? { group: condition, line: condition } : {};
  const series = run.metrics.find(({ metric }) => metric === name);
  // A change of task is told of as `attr(level)`, or as a condition on it.
  const definition = run.attributes.find(({ path }) => path === name || name.startsWith(attribute(path)));
  const links = [];
  if (runLevel.includes(name) && !series) {
    links.push([`Chart of ${name}`, address({ view: "metrics", find: name, at: during.at })]);
  } else if (componentOf(name)) {
    const { component } = componentOf(name);
    const statistic = name.slice(component.length + 1);
    links.push([`Chart of ${component}`, address({ view: "summaries", component, statistic, ...during, ...apart })]);
  }
  if (run.metrics.length) {
    const group = definition && groupBy(definition, name);
    const view = run.marksEnds && series?.episodic !== false ? "episodes" : "environments";
    const whole = series ? `Curve of ${name}` : group ? `Curves by ${definition.path}` : "Episodes then";
    const label = condition || (narrowed && picks.label) ? "These episodes" : whole;
    links.push([label, address({ view, series: series?.id, ...during, group, ...apart })]);
  }
  if (environment != null)
    links.push([`${environment}, episode ${episode}`, address({ view: "steps", env: [environment], episode })]);
  return links;
}
