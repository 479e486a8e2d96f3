// Many charts in collapsible sections, by the part of their names before the last slash. Only open ones load.

import { button, fill, h, keepChildren } from "../dom.js";
import { integer, naturalOrder } from "../format.js";
import { current, go, refresh } from "../state.js";
import { Panel } from "./panel.js";

const AT_A_TIME = 24;
const MOST_SECTIONS = 200;

// A trainer's clocks, and copies of other series. By their names they would be open in place of its losses.
const MINOR = /^(time|timers|timing|perf|by_timestep)(\/|$)/i;

const prefixOf = (name) => name.slice(0, Math.max(0, name.lastIndexOf("/"))) || "General";

function section(name) {
  const [total, grid] = [h("span.total"), h("div.charts")];
  const flip = (event) => {
    event.preventDefault();
    const others = (key) => (current()[key] ?? []).filter((other) => other !== name);
    const [from, to] = element.open ? ["opened", "closed"] : ["closed", "opened"];
    go({ [from]: others(from).length ? others(from) : null, [to]: [...others(to), name] }, { replace: true });
  };
  const more = button("Show more", () => {
    own.room += AT_A_TIME;
    refresh();
  });
  const element = h("details.section", {}, h("summary", { onclick: flip }, h("span", {}, name), total), grid, more);
  const own = { element, total, grid, more, room: AT_A_TIME };
  return own;
}

/** Sections are open at first until they hold `openAtFirst` charts. */
export function sections(openAtFirst, makePanel = () => new Panel("metric")) {
  const [element, rest] = [h("div.sections"), h("p.note")];
  const [made, panels] = [new Map(), new Map()];
  const remembered = (map, key, make) => map.get(key) ?? map.set(key, make()).get(key);

  /**
   * `metrics` have an `id` and a `title`, and optionally a `section` and `newPanel()`. A section whose metrics are all
   * `isAside` comes last, and is closed at first. Gives [metric, panel] for those that are in sight.
   */
  element.update = (state, metrics) => {
    const groups = new Map();
    for (const metric of metrics) remembered(groups, metric.section ?? prefixOf(metric.title), () => []).push(metric);
    const isAside = (name) => groups.size > 1 && groups.get(name).every((metric) => metric.isAside);
    const rank = (name) => (name === "General" ? -1 : isAside(name) ? 2 : Number(MINOR.test(name)));
    const names = [...groups.keys()].sort((a, b) => rank(a) - rank(b) || naturalOrder(a, b));
    const visible = [];
    let passed = 0;
    const listed = names.slice(0, MOST_SECTIONS).map((name) => {
      const [own, members] = [remembered(made, name, () => section(name)), groups.get(name)];
      const isOpenAtFirst = passed < openAtFirst && !isAside(name);
      const isOpen = Boolean(state.opened?.includes(name)) || (isOpenAtFirst && !state.closed?.includes(name));
      const shown = (isOpen ? members.slice(0, own.room) : []).map((metric) => [
        metric,
        remembered(panels, metric.id, metric.newPanel ?? makePanel),
      ]);
      passed += members.length;
      visible.push(...shown);
      own.element.open = isOpen;
      own.total.textContent = integer(members.length);
      own.more.hidden = members.length <= own.room;
      keepChildren(
        own.grid,
        shown.map(([, panel]) => panel.element),
      );
      return own.element;
    });
    fill(
      rest,
      names.length > listed.length && `${integer(names.length - listed.length)} more sections: search by name.`,
    );
    keepChildren(element, [...listed, rest]);
    return visible;
  };
  return element;
}
