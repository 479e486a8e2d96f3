// The overlaid environments as chips, and a box that searches the store for another.

import { call, column } from "../api.js";
import { button, fill, h, swatch } from "../dom.js";
import { pinOf } from "../navigation.js";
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

  element.update = (run, { shown, own, isPinned, position, byEpisode }) => {
    const showing = (all) => ({
      own: null,
      ...(isPinned
        ? { pin: all.map(({ name, episode }) => pinOf(name, episode)) }
        : { env: all.map(({ name }) => name) }),
      ...(byEpisode && !isPinned && { episode: position }),
    });
    const chip = (one, index) =>
      h(
        "span.chip",
        { "aria-current": shown.length > 1 && one === own ? "true" : null },
        swatch(lineColor(index)),
        button(one.label, () => go({ own: index || null }), { title: "Show this one's steps, traces, text and video" }),
        shown.length > 1 &&
          button("×", () => go(showing(shown.toSpliced(index, 1))), { "aria-label": `Remove ${one.label}` }),
      );
    const search = async (filter) => {
      const frame = await call("fetch_rl_envs", { ...run.scope, filter, max_environments: SUGGESTIONS }).catch(
        () => null,
      );
      return frame ? column(frame, "environment_id") : [];
    };
    fill(chips, shown.map(chip));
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
      go(showing([...shown, { name, episode: position }]));
    };
  };
  return element;
}
