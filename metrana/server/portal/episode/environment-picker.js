// The overlaid environments as chips, and a box that searches the store for another.

import { call, column } from "../api.js";
import { button, fill, h, refill, swatch } from "../dom.js";
import { shortNames } from "../format.js";
import { AXES, anchor, quoted } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";

const SUGGESTIONS = 20;
const LONGEST_LABEL = 36;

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

  element.update = (run, { shown, own, position, held, overlaid, overlaying }) => {
    const isSame = (one) => (other) => other.name === one.name && (other.episode ?? one.episode) === one.episode;
    const remove = (one) => {
      const others = overlaid().filter((other) => !isSame(one)(other));
      if (others.length) go(overlaying(others));
    };
    const short = shortNames(
      shown.map(({ label }) => label),
      LONGEST_LABEL,
    );
    const chip = (one, index) =>
      h(
        "span.chip",
        { "aria-current": shown.length > 1 && one === own ? "true" : null },
        swatch(lineColor(index)),
        button(short.get(one.label), () => go({ own: Math.max(0, overlaid().findIndex(isSame(one))) || null }), {
          title: `${one.label}\nClick to show its steps, traces, text and video`,
        }),
        shown.length > 1 && button("×", () => remove(one), { "aria-label": `Remove ${one.label}` }),
      );
    const search = (filter, at) =>
      call("fetch_rl_envs", { ...run.scope, at, filter, max_environments: SUGGESTIONS }).catch(() => null);
    refill(chips, shown.map(chip));
    input.onfocus = input.oninput = async () => {
      const typed = input.value;
      input.setCustomValidity("");
      const found = await search(`attr(environment_id) CONTAINS ${quoted(typed)}`);
      const names = found ? column(found, "environment_id") : [];
      if (typed === input.value)
        fill(
          suggestions,
          names.map((value) => h("option", { value })),
        );
    };
    input.onchange = async () => {
      const name = input.value;
      if (!name) return;
      const isPinned = overlaid()[0].episode != null;
      const at = isPinned ? anchor(AXES.episode, held() ?? position) : undefined;
      const found = await search(`attr(environment_id) == ${quoted(name)}`, at);
      input.setCustomValidity(found?.length ? "" : "This run has no environment of that name.");
      if (!input.reportValidity()) return;
      if (input.value === name) input.value = "";
      // It may not have come as far as the others.
      go(overlaying([...overlaid(), { name, episode: column(found, "current_episode")[0] ?? position }]));
    };
  };
  return element;
}
