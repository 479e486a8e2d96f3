// Each listed run's diagnosis in a word. They are asked for one at a time, and only once the view is drawn.

import { call, column } from "../api.js";
import { h } from "../dom.js";
import { count, listed } from "../format.js";
import { storeStamp } from "../store.js";

// While runs are being written, a verdict is renewed only after this many times as long as all of them took.
const REST_FACTOR = 10;
// So that a view that is only passed through, or typed in, starts nothing.
const PAUSE_MILLIS = 200;
// {stamp, faults, notices, isOdd, unchecked} or {stamp, error}, by the run's key. It outlasts the view.
const verdicts = new Map();

const inWords = (check) => (check === "non_finite" ? "NaN or ∞" : check.replaceAll("_", " "));
const firstOf = ([first, ...others]) => inWords(first.check) + (others.length ? ` +${others.length}` : "");

async function diagnosed(name) {
  const { findings, unchecked, is_behind_peers: isOdd } = (await call("diagnose", { run: name, may_lag: true })).value;
  const [checks, severities, texts] = ["check", "severity", "text"].map((part) => column(findings, part));
  const all = checks.map((check, row) => ({ check, text: texts[row], isFault: severities[row] === "fault" }));
  return {
    faults: all.filter(({ isFault }) => isFault),
    notices: all.filter(({ isFault }) => !isFault),
    isOdd,
    unchecked: column(unchecked, "check").filter((check) => !checks.includes(check)),
  };
}

export const isDiagnosed = ({ key }) => Boolean(verdicts.get(key)?.faults);

export const isSuspect = ({ key }) => Boolean(verdicts.get(key)?.faults?.length || verdicts.get(key)?.isOdd);

/** What a cell says of the run, as {kind, parts, title}. It never says that all is well, only what was found. */
export function verdictOn({ key, isSibling }) {
  const { faults, notices, isOdd, unchecked, error } = verdicts.get(key) ?? {};
  if (isSibling) return { kind: "unknown", parts: ["–"], title: "It holds only a part of another run." };
  if (error) return { kind: "unknown", parts: ["could not check"], title: error.message };
  if (!faults) return { kind: "waiting", parts: ["not checked yet"], title: "Its turn will come." };
  const lacking = unchecked.length ? `Not checked, for lack of data: ${listed(unchecked.map(inWords), 20)}.` : "";
  const texts = [...faults.map(({ text }) => text), ...notices.map(({ text }) => `Notice: ${text}`)];
  const title = [...texts, isOdd && "It is behind its other seeds.", lacking];
  const causes = faults.filter(({ check }) => check !== "odd_run");
  const parts = [
    causes.length > 0 && h("span.pill.fault", {}, firstOf(causes)),
    isOdd && h(causes.length < faults.length ? "span.pill.fault" : "span.pill.odd", {}, "odd seed"),
  ].filter(Boolean);
  const said = { title: title.filter(Boolean).join("\n") };
  if (parts.length) return { ...said, kind: "found", parts };
  if (notices.length) return { ...said, kind: "noticed", parts: [`notice: ${firstOf(notices)}`] };
  // Nearly every check weighs what it sees against the return's curve, as this one does.
  if (unchecked.includes("change")) return { ...said, kind: "unknown", parts: ["too little data"] };
  const partly = unchecked.length > 0 && h("small", {}, ` · ${count(unchecked.length, "check")} not run`);
  return { ...said, kind: "none", parts: ["none found", partly] };
}

/** Gives a function that has these runs diagnosed while `element` is on the page. `onarrival` hears of each. */
export function diagnoser(element, onarrival) {
  let [wanted, timer, isWorking, restsUntil] = [[], null, false, 0];
  const unexamined = () => wanted.find(({ key }) => !verdicts.has(key));
  const outdated = () => wanted.filter(({ key }) => verdicts.get(key)?.stamp !== storeStamp());

  async function work() {
    const started = performance.now();
    const renewals = started >= restsUntil ? outdated().filter(({ key }) => verdicts.has(key)) : [];
    const renews = renewals.length > 0;
    isWorking = true;
    for (let run; element.isConnected && (run = unexamined() ?? renewals.shift());) {
      const [stamp, wasSuspect] = [storeStamp(), isSuspect(run)];
      const verdict = await diagnosed(run.name).catch((error) => ({ error }));
      verdicts.set(run.key, { ...verdict, stamp });
      await onarrival(isSuspect(run) !== wasSuspect);
    }
    isWorking = false;
    if (renews) restsUntil = performance.now() + REST_FACTOR * (performance.now() - started);
    schedule();
  }

  function schedule() {
    clearTimeout(timer);
    if (isWorking || !element.isConnected || !outdated().length) return;
    timer = setTimeout(work, Math.max(PAUSE_MILLIS, unexamined() ? 0 : restsUntil - performance.now()));
  }

  return (runs) => {
    wanted = runs.filter(({ isSibling }) => !isSibling);
    schedule();
  };
}
