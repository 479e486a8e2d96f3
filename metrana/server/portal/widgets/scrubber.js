// Moves along episodes or RL steps, by slider, number, buttons or the keyboard.

import { button, h } from "../dom.js";
import { capitalised, integer } from "../format.js";

/** `onmove(position)` gets null from the last button, called `idle`. `leading` stands in for the axis's name. */
export function scrubber(onmove, { idle = "Latest", leading } = {}) {
  let place = { position: 0, latest: 0, width: 1 };
  const move = (position) => {
    // Remembered at once, so that a held key keeps counting while the page loads.
    place.position = Math.max(0, Math.min(Math.round(position) || 0, place.latest - (place.latest % place.width)));
    onmove(place.position);
  };
  const nudge = (steps) => move(place.position + steps * place.width);
  const noun = h("span.noun");
  const slider = h("input", { type: "range", min: 0, "aria-label": "Scrub", oninput: () => move(slider.value) });
  const box = h("input", {
    type: "number",
    min: 0,
    placeholder: idle,
    "aria-label": "Position",
    onchange: () => move(box.value),
  });
  const end = h("span.end");
  const follow = button(idle, () => onmove(null), { title: `${idle} (End)` });
  const element = h(
    "div.scrubber",
    {},
    leading ?? noun,
    button("‹", () => nudge(-1), { "aria-label": "Previous", title: "Previous (←)" }),
    box,
    button("›", () => nudge(1), { "aria-label": "Next", title: "Next (→)" }),
    slider,
    end,
    follow,
  );
  element.set = ({ axis, position, latest, width = 1 }) => {
    const shown = String(position ?? latest);
    place = { position: position ?? latest, latest, width };
    noun.textContent = capitalised(axis.noun);
    Object.assign(slider, { max: latest, step: width, value: shown });
    const typed = position == null && idle !== "Latest" ? "" : shown;
    if (box.defaultValue !== typed || document.activeElement !== box) box.value = box.defaultValue = typed;
    end.textContent = integer(latest);
    follow.ariaPressed = String(position == null);
  };
  element.keys = {
    ArrowLeft: ({ shiftKey }) => nudge(shiftKey ? -10 : -1),
    ArrowRight: ({ shiftKey }) => nudge(shiftKey ? 10 : 1),
    Home: () => move(0),
    End: () => onmove(null),
  };
  return element;
}
