// Shows the view that the URL names, and keeps it fresh.

import { forget } from "./api.js";
import { failure, fill, h, notice } from "./dom.js";
import { header, showHelp } from "./header.js";
import { loadRun } from "./run.js";
import { current, go, link, naming, onChange, reword } from "./state.js";
import { redeemEditLink, signInForm } from "./signing.js";
import { lookAgain, storeFor } from "./store.js";
import { onThemeChange } from "./theme.js";
import { aboutView } from "./views/about.js";
import { completionsView } from "./views/completions.js";
import { diagnosisView } from "./views/diagnosis.js";
import { environmentsView } from "./views/environments.js";
import { episodesView } from "./views/episodes.js";
import { metricsView } from "./views/metrics.js";
import { runsView } from "./views/runs.js";
import { stepsView } from "./views/steps.js";
import { summariesView } from "./views/summaries.js";

const VIEWS = {
  diagnosis: diagnosisView,
  summaries: summariesView,
  environments: environmentsView,
  episodes: episodesView,
  steps: stepsView,
  metrics: metricsView,
  completions: completionsView,
  about: aboutView,
};
const WITHOUT_ENVIRONMENTS = ["diagnosis", "metrics", "about"];
const POLL_MILLIS = 2000;
// A live page leaves the machine, which is probably training, idle for this many times as long as a refresh took.
const REST_FACTOR = 5;

const bar = header(() => mounted.placeOnLeaving?.());
const main = h("main");
let mounted = {};
let hasFailed = false;
let isSignedOut = false;
let renders = 0;
let unfinished = 0;
let nextPoll = null;

function mount(key, create) {
  if (mounted.key !== key) mounted = { key, ...create() };
  if (main.firstChild !== mounted.element) fill(main, mounted.element);
}

const noEnvironments = () =>
  notice(
    "This run has no environment data yet",
    "See its ",
    h("a", { href: link({ view: "metrics" }) }, "Metrics"),
    ".",
  );

const noStore = ({ location }) =>
  notice(
    "Waiting for the first run",
    "There is no store at ",
    h("code", {}, location),
    " yet. Start a training, or run ",
    h("code", {}, "metrana demo"),
    ".",
  );

function viewOf(state, run) {
  if (state.run == null) return "runs";
  if (Object.hasOwn(VIEWS, state.view)) return state.view;
  if (run?.metrics.length === 0) return "metrics";
  return state.at == null ? "diagnosis" : "environments";
}

function askToSignIn(error) {
  isSignedOut = true;
  fill(document.body, signInForm(error));
  document.querySelector("input").focus();
}

async function render() {
  if (isSignedOut) return;
  let state = current();
  const turn = ++renders;
  let store;
  unfinished++;
  document.body.ariaBusy = "true";
  try {
    if (state.edit) await redeemEditLink(state.edit);
    store = await storeFor(state);
    const [workspace, project] = store.projects[0] ?? [];
    const hasDefault = store.projects.some((scope) => scope.every((part) => part === "default"));
    if (project && !hasDefault && !state.project) return go({ workspace, project }, { replace: true });
    if (turn !== renders) return;
    if (store.run) reword(naming(store.run));
    state = current();
    const run = state.run == null || !store.exists ? null : await loadRun(state, store.run);
    if (turn !== renders) return;
    const name = viewOf(state, run);
    bar.update(state, name, store, run);
    if (!store.exists) return fill(main, noStore(store));
    if (run && !run.metrics.length && !WITHOUT_ENVIRONMENTS.includes(name)) return fill(main, noEnvironments());
    mount(JSON.stringify([name, state.workspace, state.project, run?.uid]), VIEWS[name] ?? runsView);
    await mounted.update(state, run);
  } catch (error) {
    if (turn !== renders) return;
    if (error.needsSignIn) return askToSignIn(error);
    hasFailed ||= Boolean(error.passing);
    bar.update(state, viewOf(state), store);
    fill(main, failure(error));
  } finally {
    document.body.ariaBusy = String(--unfinished > 0);
  }
}

async function poll() {
  nextPoll = null;
  if (isSignedOut) return;
  const started = performance.now();
  const isInUse = unfinished > 0 || document.querySelector("dialog, :is(.u-over, canvas, tr, input, button):active");
  if (!document.hidden && !isInUse) {
    const hasChanged = await lookAgain(current()).catch((error) => {
      if (error.needsSignIn) askToSignIn(error);
      hasFailed = true;
    });
    if (hasFailed) forget();
    if (hasChanged || hasFailed) {
      hasFailed = false;
      document.body.classList.add("refreshing");
      await render();
      document.body.classList.remove("refreshing");
    }
  }
  nextPoll = setTimeout(poll, Math.max(POLL_MILLIS, REST_FACTOR * (performance.now() - started)));
}

addEventListener("keydown", (event) => {
  const isTyping =
    event.target.matches("input:not([type=checkbox]), textarea, select, video") &&
    !event.target.matches(".scrubber [type=range]");
  if (isTyping && event.key === "Escape") {
    event.preventDefault(); // a search box would empty itself
    event.target.blur();
  }
  // A dialog that was just closed stays in the page until its `close` event comes.
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const search = () => main.querySelector(".toolbar input[type=search]")?.focus();
  const action = { "/": search, "?": showHelp, ...bar.keys, ...mounted.keys }[event.key];
  if (!action) return;
  event.preventDefault();
  action(event);
});
addEventListener("hashchange", () => document.querySelector("dialog[open]")?.close());
// Whoever comes back to the page should not be shown old numbers.
addEventListener("focus", () => {
  if (nextPoll == null) return;
  clearTimeout(nextPoll);
  poll();
});
addEventListener("unreachable", () => (hasFailed = true));
onChange(render);
onThemeChange(() => {
  mounted = {};
  render();
});
fill(document.body, bar, main);
render().then(() => (nextPoll = setTimeout(poll, POLL_MILLIS)));
