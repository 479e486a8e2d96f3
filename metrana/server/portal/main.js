// Shows the view that the URL names, and keeps it fresh.

import { forget, post } from "./api.js";
import { failure, fill, h, notice } from "./dom.js";
import { header, showHelp } from "./header.js";
import { loadRun } from "./run.js";
import { current, go, link, onChange } from "./state.js";
import { onThemeChange } from "./theme.js";
import { environmentsView } from "./views/environments.js";
import { episodesView } from "./views/episodes.js";
import { metricsView } from "./views/metrics.js";
import { runsView } from "./views/runs.js";
import { stepsView } from "./views/steps.js";

const VIEWS = { environments: environmentsView, episodes: episodesView, steps: stepsView, metrics: metricsView };
const POLL_MILLIS = 2000;
// A live page leaves the machine, which is probably training, idle for this many times as long as a refresh took.
const REST_FACTOR = 5;

const top = header();
const main = h("main");
let store = null;
let mounted = {};
let isLive = false;
let renders = 0;
let unfinished = 0;

function mount(key, create) {
  if (mounted.key !== key) mounted = { key, ...create() };
  if (main.firstChild !== mounted.element) fill(main, mounted.element);
}

function noEnvironments() {
  const metrics = h("a", { href: link({ view: "metrics" }) }, "Metrics");
  return notice(
    "This run has no environment data yet",
    "Log some with log_rl_environment_step, or see its ",
    metrics,
    ".",
  );
}

async function render() {
  const state = current();
  const name = state.run == null ? "runs" : Object.hasOwn(VIEWS, state.view) ? state.view : "environments";
  const turn = ++renders;
  unfinished++;
  document.body.ariaBusy = "true";
  try {
    if (!store) top.update(state, name);
    store ??= await (await post("store", {})).json();
    const [workspace, project] = store.projects[0] ?? [];
    const hasDefault = store.projects.some((scope) => scope.every((part) => part === "default"));
    if (project && !hasDefault && !state.project) return go({ workspace, project }, { replace: true });
    const run = name === "runs" ? null : await loadRun(state);
    if (turn !== renders) return;
    isLive = !run || run.status === "running";
    top.update(state, name, store, run);
    if (run && !run.metrics.length && name !== "metrics") return fill(main, noEnvironments());
    mount(JSON.stringify([name, state.workspace, state.project, state.run]), VIEWS[name] ?? runsView);
    await mounted.update(state, run);
  } catch (error) {
    if (turn !== renders) return;
    isLive = true;
    top.update(state, name, store);
    fill(main, failure(error));
  } finally {
    document.body.ariaBusy = String(--unfinished > 0);
  }
}

async function poll() {
  const started = performance.now();
  const isInUse = unfinished > 0 || document.querySelector("dialog, :is(.u-over, canvas, tr, input):active");
  if (isLive && !document.hidden && !isInUse) {
    forget();
    if (current().run == null)
      store = await post("store", {}).then(
        (response) => response.json(),
        () => store,
      );
    document.body.classList.add("refreshing");
    await render();
    document.body.classList.remove("refreshing");
  }
  setTimeout(poll, Math.max(POLL_MILLIS, REST_FACTOR * (performance.now() - started)));
}

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox], [type=range]), select");
  if (isTyping && event.key === "Escape") {
    event.preventDefault(); // a search box would empty itself
    event.target.blur();
  }
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  const search = () => main.querySelector(".toolbar input[type=search]")?.focus();
  const action = { "/": search, "?": showHelp, ...top.keys, ...mounted.keys }[event.key];
  if (!action) return;
  event.preventDefault();
  action(event);
});
addEventListener("unreachable", () => (isLive = true));
onChange(render);
onThemeChange(() => {
  mounted = {};
  render();
});
fill(document.body, top, main);
render().then(() => setTimeout(poll, POLL_MILLIS));
