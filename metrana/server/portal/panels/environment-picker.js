// The overlaid environments as chips, and a box that searches the store for another.

import { call, column } from "../api.js";
import { button, fill, h, swatch } from "../dom.js";
import { quoted } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";

const SUGGESTIONS = 20;

export function environmentPicker() {
  const chips = h("span.chips");
  const suggestions = h("datalist", { id: "environment-names" });
  const input = h("input", {
    type: "search",
    list: suggestions.id,
    placeholder: "Add an environment",
    "aria-label": "Add an environment",
  });
  const element = h(
    "div.field.wide",
    {},
    h("span", {}, "Environments"),
    h("div.picker", {}, chips, input, suggestions),
  );

  element.update = (run, names) => {
    const chip = (name, index) =>
      h(
        "span.chip",
        {},
        swatch(lineColor(index)),
        button(name, () => go({ env: [name, ...names.filter((other) => other !== name)] }), {
          title: "List this one's steps",
        }),
        names.length > 1 &&
          button("×", () => go({ env: names.filter((other) => other !== name) }), { "aria-label": `Remove ${name}` }),
      );
    const search = async (filter) => {
      const frame = await call("fetch_rl_envs", { run: run.name, filter, max_environments: SUGGESTIONS }).catch(
        () => null,
      );
      return frame ? column(frame, "environment_id") : [];
    };
    fill(chips, names.map(chip));
    input.onfocus = input.oninput = async () => {
      const typed = input.value;
      input.setCustomValidity("");
      const found = await search(`attr(environment_id) CONTAINS ${quoted(typed)}`);
      if (typed === input.value)
        fill(
          suggestions,
          found.map((value) => h("option", { value })),
        );
    };
    input.onchange = async () => {
      if (!input.value) return;
      const [name] = await search(`attr(environment_id) == ${quoted(input.value)}`);
      input.setCustomValidity(name == null ? "This run has no environment of that name." : "");
      if (!input.reportValidity()) return;
      input.value = "";
      go({ env: [...names, name] });
    };
  };
  return element;
}
