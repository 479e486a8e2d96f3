// An episode's traces: lines over its steps, or for a picture, a grid or a long vector, its value at the cursor.

import { float } from "../api.js";
import { notice } from "../dom.js";
import { integer } from "../format.js";
import { bucketWidth } from "../panels/bucket-lines.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { zoomAt } from "../widgets/looks.js";
import { arrayPicture, sizeOf } from "./array-picture.js";
import { CHART_HEIGHT, bucketsFor, noSteps, pointWords, stepLines, stepRange } from "./step-charts.js";

const MOST_LINES = 32;
// A row for each component makes a CSV, but is too slow to follow the cursor beyond this many.
const MOST_AS_ROWS = 2048;

export const componentsOf = ({ shape }) => sizeOf(shape.slice(1));
const isTerm = ({ name, shape }) => name.startsWith("terms/") && shape.length === 1;
// Of a matrix of whole numbers, such as a board, the arrangement matters more than each cell's history.
const isGrid = ({ shape, dtype }) =>
  shape.length > 2 && shape.slice(1, 3).every((length) => length > 2) && !/^(float|complex)/.test(dtype);

/** A {title, traces} for each chart. The reward's terms share one. */
export function traceCharts(traces) {
  const terms = traces.filter(isTerm);
  const others = traces.filter((trace) => !isTerm(trace)).map((trace) => ({ title: trace.name, traces: [trace] }));
  return [...(terms.length ? [{ title: "Reward terms", traces: terms }] : []), ...others];
}

const stepsCall = ({ environment, episode, ...scope }, rest) => [
  "fetch_episode_steps",
  { ...scope, episodes: Object.fromEntries([[environment, [episode]]]), ...rest },
];

function showAt(panel, trace, place, at) {
  const { name, dtype, firstStep, lastStep } = trace;
  const shape = trace.shape.slice(1).map(Number);
  const step = Math.max(Number(firstStep), Math.min(at ?? 0, Number(lastStep)));
  const wanted = { traces: [name], steps: stepRange(step) };
  const isComplex = dtype.startsWith("complex");
  const draw = ({ columns, value }) => {
    const subtitle = `at step ${integer(step)}; ${isComplex ? "magnitude of " : ""}${dtype} [${shape.join(", ")}]`;
    const values = (columns ? columns.at(-1).values : (value.traces[name]?.values ?? [])).map((each) =>
      Number(float(each) ?? NaN),
    );
    if (values.length !== componentsOf(trace))
      return { subtitle, content: notice(values.length ? "It has another shape here" : "No value here"), warnings: [] };
    if (shape.length > 1) return { subtitle, content: arrayPicture(values, shape, dtype), warnings: [] };
    const marks = values.flatMap((each, x) => (Number.isFinite(each) ? [] : { x, value: each }));
    const line = { label: name, color: lineColor(0), x: [...values.keys()], y: values, marks };
    const options = { title: name, height: CHART_HEIGHT, noun: "component", zoom: zoomAt([name, "component"]) };
    return { subtitle, content: chart([line], options), warnings: [] };
  };
  const asRows = !isComplex && (shape.length === 1 || componentsOf(trace) <= MOST_AS_ROWS);
  const call = asRows ? stepsCall(place, wanted) : ["fetch_episode", { ...place, ...wanted, videos: false }];
  return panel.show({ title: name, call, depends: step, draw });
}

export function showTrace(panel, { title, traces }, place, cursor, zoom) {
  const [first] = traces;
  let showing;
  const isAtCursor = componentsOf(first) > MOST_LINES || isGrid(first);
  panel.element.classList.toggle("at-cursor", isAtCursor);
  cursor.watch(panel.element, (at) => isAtCursor && (showing = showAt(panel, first, place, at)));
  if (isAtCursor) return showing;

  const draw = (frame) => {
    if (!frame.length) return { content: noSteps(zoom), warnings: [] };
    const labelOf = (key) => (isTerm(first) ? key.slice("terms/".length) : (/\[[\d, ]+\][^{]*/.exec(key)?.[0] ?? key));
    const width = bucketWidth(frame);
    const content = chart(
      stepLines(frame).map((line, index) => ({ ...line, label: labelOf(line.key), color: lineColor(index) })),
      {
        ...{ title, width, zoom, cursor },
        height: CHART_HEIGHT,
        noun: "step",
        named: isTerm(first),
        leadsCursor: true,
        onpick: (step) => go({ step, of: null }, { replace: true }),
      },
    );
    const subtitle = `trace of ${place.environment}, episode ${integer(place.episode)}${pointWords(width)}`;
    return { content, subtitle, warnings: [] };
  };
  const [from, to] = zoom.range ?? [0, Infinity];
  const spanOf = ({ firstStep, lastStep }) => Math.min(to, lastStep) - Math.max(from, firstStep) + 1;
  const call = stepsCall(place, {
    traces: traces.map(({ name }) => name),
    steps: zoom.range && stepRange(from, to),
    buckets_count: traces.some((trace) => spanOf(trace) > bucketsFor(title)) ? bucketsFor(title) : undefined,
  });
  return panel.show({ title, call, depends: zoom.name, draw });
}
