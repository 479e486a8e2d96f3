// The bar at the top: where you are, the tabs, and the keys.

import { button, dialog, fill, h } from "./dom.js";
import { count, integer } from "./format.js";
import { signOut } from "./signing.js";
import { freshLink, go, link } from "./state.js";
import { toggleTheme } from "./theme.js";
import { select } from "./widgets/controls.js";
import { facts, statusPill } from "./widgets/table.js";

const TABS = {
  diagnosis: "Diagnosis",
  environments: "Environments",
  episodes: "Episodes",
  steps: "Steps",
  summaries: "Summaries",
  metrics: "Metrics",
  completions: "Completions",
  about: "About",
};
const KEYS = {
  d: "diagnosis",
  2: "environments",
  3: "episodes",
  4: "steps",
  5: "metrics",
  6: "completions",
  s: "summaries",
  a: "about",
};
const HELP = [
  ["← →", "Previous or next episode, RL step or bucket; ten with Shift"],
  ["Home, End", "The start, or the latest"],
  ["1 to 6", "Runs, Environments, Episodes, Steps, Metrics, Completions"],
  ["D, S, A", "Diagnosis, Summaries, About"],
  ["/", "Filter or search"],
  ["Click a curve", "List what lies under that point"],
  ["Click a flag, or drag on the curve", "Explain that change or range"],
  ["Drag on a chart", "Zoom in; on the curve, with Shift"],
  ["Click in a legend", "Show that line alone; with Shift, add it"],
  ["Click an attribute's value", "Filter by it"],
  ["Click a row or a cell", "Open that episode's steps"],
];

export const showHelp = () => dialog("Keys and clicks", facts(HELP));

function extent({ environments_count: environments, latest_rl_step: rlStep }) {
  return [count(environments, "environment"), rlStep != null && `RL step ${integer(rlStep)}`]
    .filter(Boolean)
    .join(" · ");
}

/** The address at which the project's Runs were last seen, with their filter and ticks. */
function runsAddress(state, view) {
  const key = `metrana-runs${freshLink({})}`;
  if (view === "runs") sessionStorage.setItem(key, link({}, state));
  return sessionStorage.getItem(key) ?? freshLink({});
}

/** `placeOnLeaving()` resolves to the changes that take the view's place along to the next tab. */
export function header(placeOnLeaving) {
  const switchProject = (value) => {
    const [workspace, project] = JSON.parse(value);
    location.hash = link({ workspace, project }, {});
  };
  const project = select("Project", switchProject, { showLabel: false });
  const [place, tabs, summary] = [h("span.place"), h("nav.tabs"), h("span.extent")];
  const relatives = select("Related runs", (run) => go({ run, page: null }), { showLabel: false });
  relatives.title = "A rewind moves what came after it to a sibling run";
  let drawn;
  const brand = h("a.brand", {}, h("img", { src: "portal/icon.svg", alt: "" }), "metrana");
  const [user, leave] = [h("span.user"), button("Sign out", signOut, { hidden: true })];
  const tools = [
    user,
    leave,
    h("a", { href: "docs" }, "API"),
    button("Theme", toggleTheme),
    button("?", showHelp, { "aria-label": "Help" }),
  ];
  const element = h("header.top", {}, brand, project, place, relatives, tabs, summary, h("div.tools", {}, tools));

  element.update = (state, view, store, run) => {
    const scopes = store?.projects ?? [];
    const several = new Set(scopes.map(([workspace]) => workspace)).size > 1;
    const options = scopes.map((scope) => ({
      value: JSON.stringify(scope),
      label: several ? scope.join(" / ") : scope[1],
    }));
    project.set(JSON.stringify([state.workspace ?? "default", state.project ?? "default"]), options);
    project.hidden = options.length < 2 && !state.project;
    user.textContent = store?.user ?? "";
    user.hidden = leave.hidden = !store?.user;
    Object.assign(brand, { href: freshLink({}), title: store?.location ?? "" });
    const tab = ([name, label]) => {
      const changes = { view: name, page: null };
      const onclick = async (event) => {
        if (event.ctrlKey || event.metaKey || event.shiftKey) return;
        event.preventDefault();
        go({ ...changes, ...(await placeOnLeaving()) });
      };
      return h(
        "a",
        { href: link(changes), onclick, "data-view": name, "aria-current": name === view ? "page" : null },
        label,
      );
    };
    const runs = h("a", { href: runsAddress(state, view), "aria-current": view === "runs" ? "page" : null }, "Runs");
    const named = [
      h("span.slash", {}, "/"),
      h("h1", { title: state.run }, state.run),
      run?.status && statusPill(run.status),
    ];
    const lacking = { completions: !run?.texts?.includes("completion"), summaries: !run?.hasSummaries };
    const offered = Object.entries(TABS).filter(([name]) => !lacking[name]);
    // A link that is replaced between the press and the release of a button loses its click.
    const wanted = JSON.stringify([state, view, run?.status, offered]);
    if (wanted !== drawn) {
      fill(place, runs, view !== "runs" && named);
      fill(tabs, view !== "runs" && offered.map(tab));
    }
    drawn = wanted;
    relatives.hidden = !run?.relatives?.length;
    relatives.set("", [
      { value: "", label: count(run?.relatives?.length ?? 0, "related run") },
      ...(run?.relatives ?? []),
    ]);
    summary.textContent = run ? extent(run.info) : view === "runs" ? (store?.location ?? "") : "";
    document.title = view === "runs" ? "metrana" : `${state.run} · ${TABS[view]} · metrana`;
  };
  const clicking = (selector) => () => element.querySelector(selector)?.click();
  const ofViews = Object.entries(KEYS).map(([key, view]) => [key, clicking(`[data-view=${view}]`)]);
  element.keys = { 1: clicking(".place a"), ...Object.fromEntries(ofViews) };
  return element;
}
