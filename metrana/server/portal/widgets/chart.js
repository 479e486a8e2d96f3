// A chart with its legend and its tools.

import { button, h, swatch } from "../dom.js";
import { shortNames } from "../format.js";
import { savePng } from "./chart-image.js";
import { countPlot, linePlot } from "./line-plot.js";
import { enlarge, isEnlarged, lookOf, setLook } from "./looks.js";
import { surface } from "./surface.js";

const LONGEST_LABEL = 36;
// Of the window's height. The rest is for the panel's title, its legend and its notes.
const ENLARGED_SHARE = 0.7;
// The labels of the lines that a chart has isolated, by its title.
const isolated = new Map();

/**
 * A line is {label, color, x, y} and optionally {low, high, counts, partial, detail(i), marks: [{x, value}]}. It is
 * dashed where `partial` is true. The options:
 *
 *   title, noun, height   its name, what x counts, and its size
 *   width, extent         a bucket's width, and the x range if that is not the data's
 *   zoom                  {range, set(range)}, as from `zoomAt`
 *   selected, cursor      a highlighted [first, last], and a `Cursor` to show
 *   onpick(x, line, i)    hears a click, with the nearest line and its point
 *   onrange(first, last)  hears a drag, which then zooms only with Shift
 *   changes, onchange     [{first, last, label, text}] to mark, and what hears a click on one's flag
 *   underlay(plot)        paints beneath the lines
 *   timeline              [{x, when, text, isFault, onclick}]: dated events, such as a resume, to mark on the x axis
 */
export function chart(lines, options) {
  const { title, zoom } = options;
  const shown = () => {
    const chosen = lines.filter(({ label }) => isolated.get(title)?.has(label));
    return chosen.length ? chosen : lines;
  };
  const outside = h("span.outside", { hidden: true });
  const drawing = surface((element, width) => {
    const given = { ...options, ...(isEnlarged(title) && enlarged(options)), look: lookOf(title) };
    const plots = [linePlot(element, width, shown(), given)];
    if (options.counted) plots.push(countPlot(element, width, shown(), given));
    outside.hidden = !plots[0].outside;
    outside.textContent = `△▽ ${plots[0].outside} off the scale`;
    return () => plots.forEach((plot) => plot.destroy());
  });

  const isolate = (label, { shiftKey }) => {
    const labels = new Set(shown() === lines ? [] : isolated.get(title));
    if (!shiftKey) isolated.set(title, new Set(labels.size === 1 && labels.has(label) ? [] : [label]));
    else isolated.set(title, labels.delete(label) ? labels : labels.add(label));
    figure.repaint();
  };
  const short = shortNames(
    lines.map(({ label }) => label),
    LONGEST_LABEL,
  );
  const entries = (lines.length > 1 || options.named ? lines : []).map(({ label, color }) =>
    button([swatch(color), short.get(label)], (event) => isolate(label, event), {
      title: `${label}\nClick to show it alone; with Shift, to add it`,
    }),
  );
  const marked = lines.some(({ marks }) => marks?.length) && h("span.non-finite", {}, "✕ NaN  ▲ +∞  ▼ -∞");
  const tools = chartTools(options, () => savePng(drawing.querySelector("canvas"), title, shown()));
  const figure = h(
    "figure.chart",
    { "aria-label": lines.map(({ label }) => label).join(", "), chartTitle: title, zoomName: zoom.name, lines },
    h("figcaption", {}, h("div.legend", {}, entries, marked, outside), tools),
    drawing,
  );
  const addressed = () => JSON.stringify([zoom.range, isEnlarged(title)]);
  let painted;
  figure.followAddress = () => painted !== addressed() && figure.repaint();
  figure.repaint = () => {
    painted = addressed();
    figure.classList.toggle("enlarged", isEnlarged(title));
    const visible = new Set(shown());
    entries.forEach((entry, index) => entry.classList.toggle("muted", !visible.has(lines[index])));
    tools.update();
    drawing.repaint();
  };
  figure.repaint();
  return figure;
}

/** What a click leads to lies behind an enlarged chart, so it shrinks first. A drag always zooms. */
function enlarged({ onpick, onchange }) {
  const shrinking = (hear) =>
    hear &&
    ((...heard) => {
      enlarge(null);
      hear(...heard);
    });
  const height = Math.round(innerHeight * ENLARGED_SHARE);
  return { height, onpick: shrinking(onpick), onchange: shrinking(onchange), onrange: undefined };
}

function chartTools({ title, zoom }, saveImage) {
  const change = (changes) => setLook(title, { ...lookOf(title), ...changes });
  const flip = (label, name, hint) => button(label, () => change({ [name]: !lookOf(title)[name] }), { title: hint });
  const slider = h("input", {
    type: "range",
    min: 0,
    max: 0.99,
    step: 0.01,
    "aria-label": "Smoothing",
    oninput: () => change({ smoothing: Number(slider.value) }),
  });
  const log = flip("Log", "log", "A logarithmic y axis");
  const trim = flip("Trim", "trim", "Fit the y axis to the usual values, and mark the outliers at its edge");
  const everywhere = button("To all", () => setLook(null, lookOf(title)), { title: "Draw every chart this way" });
  const whole = button("Zoom out", () => zoom.set(undefined), { className: "accented" });
  const resize = button("", () => enlarge(isEnlarged(title) ? null : title));
  const element = h(
    "div.chart-tools",
    {},
    whole,
    everywhere,
    h("label", { title: "Smoothing" }, "Smooth", slider),
    log,
    trim,
    resize,
    button("PNG", saveImage),
  );
  element.update = () => {
    const look = lookOf(title);
    slider.value = look.smoothing;
    log.ariaPressed = String(look.log);
    trim.ariaPressed = String(look.trim);
    everywhere.hidden = JSON.stringify(look) === JSON.stringify(lookOf(null));
    whole.hidden = !zoom.range;
    resize.textContent = isEnlarged(title) ? "Shrink" : "Enlarge";
    resize.classList.toggle("accented", isEnlarged(title));
    element.classList.toggle("in-use", Boolean(look.smoothing || look.log || look.trim || zoom.range));
  };
  return element;
}
