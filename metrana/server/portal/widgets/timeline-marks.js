// Dated events on a chart, such as a resume or the start of a fault: a rule across it, and a diamond on its x axis.

import uPlot from "../vendor/uplot/uPlot.esm.js";
import { button, h } from "../dom.js";
import { integer } from "../format.js";
import { token } from "../theme.js";

// In pixels. Events nearer than this share a diamond, or the diamonds would cover each other.
const REACH = 12;
const MOST_LISTED = 6;
// Beyond this many diamonds, as with a checkpoint at each update, only faults get a rule: the rest would hide the curve.
const MOST_RULES = 12;

/** The events in sight as [{left, events, isFault}], with `left` in pixels from the start of the x axis. */
function clusters(plot, { timeline = [], width = 1 }) {
  const { min, max } = plot.scales.x;
  const found = [];
  // The last bucket is drawn at its first position, so an event within it lies beyond the axis.
  for (const event of timeline.filter(({ x }) => x >= min && x < max + width).sort((a, b) => a.x - b.x)) {
    const left = plot.valToPos(Math.min(event.x, max), "x");
    if (!found.length || left - found.at(-1).left >= REACH) found.push({ left, events: [] });
    found.at(-1).events.push(event);
  }
  return found.map((cluster) => ({ ...cluster, isFault: cluster.events.some(({ isFault }) => isFault) }));
}

const faultsFirst = (events) => events.toSorted((a, b) => Boolean(b.isFault) - Boolean(a.isFault));

function described(events, noun) {
  const line = ({ x, when = `${noun} ${integer(x)}`, text, isFault }) =>
    h(isFault ? "div.fault" : "div", {}, `◆ ${when}: ${text}`);
  const rest = events.length > MOST_LISTED && h("small", {}, `and ${integer(events.length - MOST_LISTED)} more`);
  return h("div.events", {}, faultsFirst(events).slice(0, MOST_LISTED).map(line), rest);
}

/** For the chart's tooltip. */
export function eventsNear(plot, left, options) {
  const near = clusters(plot, options).filter((cluster) => Math.abs(cluster.left - left) <= REACH / 2);
  const events = near.flatMap((cluster) => cluster.events);
  return events.length > 0 && described(events, options.noun);
}

export function drawEventRules(plot, options) {
  const { ctx, bbox } = plot;
  const all = clusters(plot, options);
  ctx.save();
  ctx.setLineDash([2 * uPlot.pxRatio, 3 * uPlot.pxRatio]);
  ctx.lineWidth = uPlot.pxRatio;
  for (const { left, isFault } of all.filter((cluster) => cluster.isFault || all.length <= MOST_RULES)) {
    const x = Math.round(bbox.left + left * uPlot.pxRatio) + 0.5;
    ctx.strokeStyle = `${token(isFault ? "danger" : "muted")}a0`;
    ctx.stroke(new Path2D(`M${x},${bbox.top}v${bbox.height}`));
  }
  ctx.restore();
}

export function addEventMarks(plot, tip, options) {
  const { offsetLeft, offsetTop, offsetHeight } = plot.over;
  for (const { left, events, isFault } of clusters(plot, options)) {
    const show = () => tip.show(offsetLeft + left, offsetHeight, described(events, options.noun));
    const mark = button("", faultsFirst(events).find(({ onclick }) => onclick)?.onclick, {
      className: isFault ? "event fault" : "event",
      "aria-label": events.map(({ text }) => text).join(" "),
      style: { left: `${offsetLeft + left}px`, top: `${offsetTop + offsetHeight}px` },
      ...{ onmousemove: show, onfocus: show, onmouseleave: tip.hide, onblur: tip.hide },
    });
    plot.over.parentElement.append(mark);
  }
}
