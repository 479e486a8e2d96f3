// A choice for each label, such as the agent or the policy.

import { h, keepChildren } from "../dom.js";
import { capitalised } from "../format.js";
import { current, go } from "../state.js";
import { select } from "../widgets/controls.js";

/** The state's labels with one key's value replaced; none for all values. */
export function relabelled(key, value, labels = current().label ?? []) {
  const others = labels.filter((pair) => !pair.startsWith(`${key}=`));
  const all = value == null ? others : [...others, `${key}=${value}`];
  return all.length ? all : null;
}

/** A new pick with those of the earlier ones that some series has beside it, so that the choice is never empty. */
function fitting(pick, picked, labelSets) {
  const together = (pairs) => {
    const concerned = labelSets.filter((labels) => pairs.every(([key]) => Object.hasOwn(labels, key)));
    return !concerned.length || concerned.some((labels) => pairs.every(([key, value]) => labels[key] === value));
  };
  const kept = [pick];
  for (const other of picked) if (other[0] !== pick[0] && together([...kept, other])) kept.push(other);
  return kept.map((pair) => pair.join("="));
}

export function labelPicker() {
  let pick;
  const element = h("div.labels");
  const choices = new Map();
  element.update = (labels, picked) => {
    pick = (key, value) =>
      go({ label: value ? fitting([key, value.slice(1)], picked, labels.labelSets) : relabelled(key), page: null });
    const shown = [...labels].map(([key, values]) => {
      const onchange = (value) => pick(key, value);
      const choice = choices.get(key) ?? choices.set(key, select(capitalised(key), onchange)).get(key);
      // An equals sign tells a label whose value is empty from no choice.
      const options = values.map((value) => ({ value: `=${value}`, label: value }));
      const value = new Map(picked).get(key);
      choice.set(value == null ? "" : `=${value}`, [{ value: "", label: "All" }, ...options]);
      return choice;
    });
    keepChildren(element, shown);
  };
  return element;
}
