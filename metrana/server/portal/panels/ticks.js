// The episodes that are ticked in a table, to be overlaid in Steps.

import { button, h } from "../dom.js";
import { extremeEpisode, pinOf, readPin, toSteps } from "../navigation.js";
import { current, go } from "../state.js";
import { showTicks, tickBox } from "../widgets/table.js";

/** `place` is an episode, or for a row that pools several the [first, last] of its range. */
export function episodeTick(name, place, label = name) {
  const pin = pinOf(name, Array.isArray(place) ? place.join("-") : place);
  return tickBox(pin, `Overlay ${label}`, (isTicked) => {
    const others = (current().tick ?? []).filter((other) => other !== pin);
    const tick = isTicked ? [...others, pin] : others;
    go({ tick: tick.length ? tick : null }, { replace: true });
  });
}

/** A pooled row stands for the episode that a click on it opens. */
async function overlay(run, chosen, best) {
  const ticks = current()
    .tick.map(readPin)
    .filter(({ name }) => name);
  const bounds = ({ episode }) => episode.split("-").map(Number);
  if (!chosen.series.episodic)
    return toSteps({ env: ticks.map(({ name }) => name), by: "rl_step", rlstep: bounds(ticks[0])[0] });
  const found = await Promise.all(
    ticks.map((tick) =>
      tick.episode.includes("-") ? extremeEpisode(run, chosen, tick.name, bounds(tick), best) : tick,
    ),
  );
  toSteps({ pin: found.filter(Boolean).map(({ name, episode }) => pinOf(name, episode)) });
}

/** The buttons that overlay or clear the ticks. `update` also sets the boxes within `panel`. */
export function overlayButtons() {
  let act;
  const start = button("", () => act(), { className: "accented" });
  const element = h(
    "span.tools",
    { hidden: true },
    start,
    button("Untick", () => go({ tick: null })),
  );
  element.update = (panel, run, chosen, best) => {
    const { tick = [] } = current();
    act = () => overlay(run, chosen, best);
    element.hidden = !tick.length;
    start.textContent = `Overlay ${tick.length}`;
    showTicks(panel.element, (pin) => tick.includes(pin));
  };
  return element;
}
