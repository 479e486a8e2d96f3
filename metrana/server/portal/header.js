// The bar at the top: where you are, the tabs, and the keys.

import { button, dialog, fill, h } from "./dom.js";
import { count, integer } from "./format.js";
import { freshLink, link } from "./state.js";
import { toggleTheme } from "./theme.js";
import { statusPill } from "./views/runs.js";
import { select } from "./widgets/controls.js";
import { facts } from "./widgets/table.js";

const TABS = { environments: "Environments", episodes: "Episodes", steps: "Steps", metrics: "Metrics" };
const HELP = [
  ["← →", "Previous or next episode, RL step or bucket; ten with Shift"],
  ["Home, End", "The start, or the latest"],
  ["1 to 5", "Runs, Environments, Episodes, Steps, Metrics"],
  ["/", "Filter or search"],
  ["Click a curve", "List what lies under that point"],
  ["Drag on a curve", "Zoom in"],
  ["Click a row or a cell", "Open that episode's steps"],
];

export const showHelp = () => dialog("Keys and clicks", facts(HELP));

function extent({ environments_count: environments, latest_rl_step: rlStep }) {
  return [count(environments, "environment"), rlStep != null && `RL step ${integer(rlStep)}`]
    .filter(Boolean)
    .join(" · ");
}

export function header() {
  const switchProject = (value) => {
    const [workspace, project] = JSON.parse(value);
    location.hash = link({ workspace, project }, {});
  };
  const project = select("Project", switchProject, { showLabel: false });
  const [place, tabs, summary] = [h("span.place"), h("nav.tabs"), h("span.extent")];
  const brand = h("a.brand", {}, h("img", { src: "portal/icon.svg", alt: "" }), "metrana");
  const tools = [
    h("a", { href: "docs" }, "API"),
    button("Theme", toggleTheme),
    button("?", showHelp, { "aria-label": "Help" }),
  ];
  const element = h("header.top", {}, brand, project, place, tabs, summary, h("div.tools", {}, tools));

  element.update = (state, view, store, run) => {
    const scopes = store?.projects ?? [];
    const several = new Set(scopes.map(([workspace]) => workspace)).size > 1;
    const options = scopes.map((scope) => ({
      value: JSON.stringify(scope),
      label: several ? scope.join(" / ") : scope[1],
    }));
    project.set(JSON.stringify([state.workspace ?? "default", state.project ?? "default"]), options);
    project.hidden = options.length < 2 && !state.project;
    Object.assign(brand, { href: freshLink({}), title: store?.location ?? "" });
    const tab = ([name, label]) =>
      h(
        "a",
        { href: link({ view: name, page: null, search: null }), "aria-current": name === view ? "page" : null },
        label,
      );
    const runs = h("a", { href: freshLink({}), "aria-current": view === "runs" ? "page" : null }, "Runs");
    fill(
      place,
      runs,
      view !== "runs" && [
        h("span.slash", {}, "/"),
        h("h1", { title: state.run }, state.run),
        run?.status && statusPill(run.status),
      ],
    );
    fill(tabs, view !== "runs" && Object.entries(TABS).map(tab));
    summary.textContent = run ? extent(run.info) : view === "runs" ? (store?.location ?? "") : "";
    document.title = view === "runs" ? "metrana" : `${state.run} · ${TABS[view]} · metrana`;
  };
  element.keys = Object.fromEntries(
    [1, 2, 3, 4, 5].map((n) => [n, () => element.querySelectorAll(".place a, .tabs a")[n - 1]?.click()]),
  );
  return element;
}
