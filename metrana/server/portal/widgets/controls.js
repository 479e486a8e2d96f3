// Form controls. Each is built once and then `set`, so that a live update never takes the focus or a half-typed text.

import { button, fill, h } from "../dom.js";

const PAUSE_MILLIS = 150;

const asOption = (option) => (typeof option === "string" ? { value: option, label: option } : option);

const field = (label, control, classes = "") => h(`div.field${classes}`, {}, label && h("span", {}, label), control);

export function select(label, onchange, { showLabel = true } = {}) {
  const input = h("select", { "aria-label": label, onchange: () => onchange(input.value) });
  const element = field(showLabel && label, input);
  let listed;
  element.set = (value, options) => {
    if (listed !== JSON.stringify(options)) {
      listed = JSON.stringify(options);
      const groups = new Map();
      fill(input);
      for (const { value, label, group } of options.map(asOption)) {
        if (group && !groups.has(group)) groups.set(group, input.appendChild(h("optgroup", { label: group })));
        (groups.get(group) ?? input).append(h("option", { value }, label));
      }
    }
    input.value = value;
  };
  return element;
}

/** `options` maps each value to its label. */
export function toggle(label, options, onchange, { showLabel = true } = {}) {
  const buttons = Object.entries(options).map(([value, text]) => button(text, () => onchange(value), { value }));
  const element = field(showLabel && label, h("div.toggle", { role: "group", "aria-label": label }, buttons));
  element.set = (value) => {
    for (const each of buttons) each.ariaPressed = String(each.value === value);
  };
  return element;
}

/** It reports on Enter, or `asYouType` at each short pause. */
export function textBox(label, placeholder, onchange, { asYouType = false } = {}) {
  const input = h("input", { type: "search", placeholder, spellcheck: false, "aria-label": label });
  let shown = "";
  let pause;
  const commit = () => {
    clearTimeout(pause);
    if (input.isConnected && input.value.trim() !== shown) onchange((shown = input.value.trim()));
  };
  input.addEventListener("change", commit);
  input.addEventListener("input", () => {
    clearTimeout(pause);
    if (input.value === "") commit();
    else if (asYouType) pause = setTimeout(commit, PAUSE_MILLIS);
  });
  const element = field(label, input, asYouType ? ".search" : ".wide");
  element.set = (value = "") => {
    if (value !== shown) input.value = shown = value;
  };
  return element;
}

/** A drop-down list of check boxes, with a search once it is long. */
export function checklist(label, onchange) {
  const MOST_LISTED = 200;
  const list = h("div.options");
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": `Search ${label}`, oninput: draw });
  const element = h("details.menu", { ontoggle: draw }, h("summary", {}, label), h("div", {}, search, list));
  let chosen = [];
  let options = [];

  function draw() {
    const matching = options.filter((option) => option.label.toLowerCase().includes(search.value.toLowerCase()));
    const box = ({ value, label }) => {
      const flip = () => {
        chosen = chosen.includes(value) ? chosen.filter((other) => other !== value) : [...chosen, value];
        onchange(chosen);
      };
      return h("label", {}, h("input", { type: "checkbox", checked: chosen.includes(value), onchange: flip }), label);
    };
    fill(
      list,
      element.open && matching.slice(0, MOST_LISTED).map(box),
      matching.length > MOST_LISTED && "Search for more…",
    );
  }

  element.set = (...values) => {
    [chosen, options] = values;
  };
  return element;
}

addEventListener("click", ({ target }) => {
  for (const menu of document.querySelectorAll("details.menu[open]")) menu.open = menu.contains(target);
});
