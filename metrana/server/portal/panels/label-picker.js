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

export function labelPicker() {
  const element = h("div.labels");
  const choices = new Map();
  element.update = (labels, picked) => {
    const shown = [...labels].map(([key, values]) => {
      const pick = (value) => go({ label: relabelled(key, value ? value.slice(1) : null), page: null });
      const choice = choices.get(key) ?? choices.set(key, select(capitalised(key), pick)).get(key);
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
