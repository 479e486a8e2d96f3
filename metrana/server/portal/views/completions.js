// For language models: each prompt is an environment, and its completions are shown side by side, through training.

import { call, column, rowNumbers, rowsByValue } from "../api.js";
import { pathsOf, summaryColumn } from "../columns.js";
import { button, h, keepChildren, notice } from "../dom.js";
import { count, integer, number, span, verbatim } from "../format.js";
import { mixingNote } from "../labels.js";
import { openEpisode } from "../navigation.js";
import { newestOnly } from "../newest-only.js";
import { labelPicker } from "../panels/label-picker.js";
import { diagnose, timelineOf } from "../panels/leads.js";
import { dataToggle } from "../panels/toolbar.js";
import { AXES, allOf, containing, metricOptions, range, summary } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { wholeRange } from "../widgets/chart-math.js";
import { chart } from "../widgets/chart.js";
import { select, textBox } from "../widgets/controls.js";
import { zoomAt } from "../widgets/looks.js";
import { Panel } from "../widgets/panel.js";
import { pager, table } from "../widgets/table.js";

const PAGE = 25;
const RL_STEPS_SHOWN = 4;
const MOST_SIDE_BY_SIDE = 64;
const MOST_FACTS = 8;
const ORDERS = ["avg", "completions", "unscored"];

const mean = (values) => values.reduce((total, value) => total + value, 0) / values.length;

/** The filter is judged for each completion, so a prompt's mean and count are of those that pass. */
async function showPrompts(panel, state, run, reward) {
  const order = ORDERS.includes(state.sort) ? { key: state.sort, descending: state.order === "desc" } : { key: "avg" };
  const page = state.page ?? 0;
  const request = {
    ...run.scope,
    series: summary(reward, "avg"),
    filter: allOf(state.filter, state.words && `text(prompt) ~= ${containing(state.words)}`),
    order_by: order.key,
    descending: order.descending || undefined,
    max_environments: PAGE,
    skip: page * PAGE,
  };
  const draw = (frame) => {
    const { total_count: total, unscored_prompts: unscored } = frame.attrs;
    if (!total) return { content: notice("No prompt matches", "Loosen the search or the filter."), warnings: [] };
    const names = column(frame, "environment_id");
    const sorting = (label, sort) => ({ label, sort, values: column(frame, sort) });
    const columns = [
      { label: "prompt", values: column(frame, "prompt").map((text, row) => text ?? names[row]) },
      { ...sorting(summaryColumn(reward, "avg").label, "avg"), bar: true },
      sorting("n", "completions"),
      ...(unscored || column(frame, "unscored").some(Boolean) ? [sorting("unscored", "unscored")] : []),
    ];
    const open = (row) => go({ env: [names[row]], pin: null, episode: null });
    const marked = names.indexOf(state.env?.[0] ?? names[0]);
    const withoutReward =
      unscored > 0 &&
      `${count(unscored, "prompt")} had no finite ${reward.metric}: it was missing, NaN or infinite. Sort by unscored to find them.`;
    return {
      subtitle: "over the whole run",
      note: [mixingNote(reward), withoutReward],
      content: [table(columns, rowNumbers(frame), { order, marked, open, keys: names }), pager(page, PAGE, total)],
      // The column of unscored completions says what the warning of skipped points would.
      warnings: frame.warnings.filter((warning) => !warning.includes("NaN or infinite")),
    };
  };
  await panel.show({ title: "Prompts", call: ["fetch_prompts", request], depends: [order, page, state.env], draw });
  const frame = await call("fetch_prompts", request).catch(() => null);
  return frame && column(frame, "environment_id")[0];
}

/** The first and the last of the RL steps, some evenly between them, and the one that was chosen. */
function spread(steps, chosen) {
  const share = (index) => steps[Math.round((index * (steps.length - 1)) / (RL_STEPS_SHOWN - 1))];
  const nearest = chosen == null ? [] : [steps.findLast((step) => step <= chosen) ?? steps[0]];
  const shown = [...nearest, ...Array.from({ length: RL_STEPS_SHOWN }, (_, index) => share(index))];
  return steps.length ? [...new Set(shown)].sort((a, b) => a - b) : [];
}

const completionsOf = (state, run, reward, environment) => ({
  ...run.scope,
  environments: [environment],
  filter: state.filter,
  order_by: `${summary(reward, "avg")} DESC`,
  series_summaries: [summary(reward, "avg")],
  completed: true,
});

const byRlStep = (frame) => [...rowsByValue(column(frame, "last_rl_step"))].sort(([a], [b]) => a - b);

/** The prompt, and its rewards through training. Resolves to the RL steps in which it has completions. */
async function showPrompt(panel, state, run, reward, environment) {
  const request = completionsOf(state, run, reward, environment);
  const timeline = timelineOf(run);
  const beside = async () => {
    const first = { environments: [environment], filter: "text(prompt) EXISTS", texts: "prompt", max_episodes: 1 };
    return (await call("fetch_rl_episodes", { ...run.scope, ...first })).columns.at(-1).values[0];
  };
  const draw = (frame, text) => {
    if (!frame.length) return { content: notice("No completions here", "Loosen the filter."), warnings: [] };
    const [groups, rewards] = [byRlStep(frame), frame.columns.at(-1).values];
    const scored = groups.map(([, rows]) => rows.map((row) => rewards[row]).filter(Number.isFinite));
    const each = (reduce) => scored.map((values) => (values.length ? reduce(values) : null));
    const unscored = (i) => groups[i][1].length - scored[i].length;
    const line = {
      label: reward.metric,
      color: lineColor(0),
      x: groups.map(([step]) => step),
      y: each(mean),
      low: each((values) => wholeRange(values)[0]),
      high: each((values) => wholeRange(values)[1]),
      detail: (i) => count(groups[i][1].length, "completion") + (unscored(i) ? `, ${unscored(i)} unscored` : ""),
    };
    const curve = chart([line], {
      title: `${reward.metric} of the prompt`,
      height: 130,
      noun: "RL step",
      zoom: zoomAt([environment]),
      timeline,
      selected: state.at == null ? undefined : [state.at, state.at],
      onpick: (at) => go({ at, until: at }),
    });
    const isScored = scored.some((values) => values.length);
    const steps = count(groups.length, "RL step");
    return {
      subtitle: `${environment}: ${isScored ? `mean, worst and best in ${steps}; click to add one` : `no finite ${reward.metric} in ${steps}`}`,
      content: [h("pre.prompt", {}, text ?? environment), (isScored || groups.length > RL_STEPS_SHOWN) && curve],
      warnings: [],
    };
  };
  const csv = { texts: run.texts, attributes: pathsOf(run) };
  await panel.show({
    title: "Prompt",
    call: ["fetch_rl_episodes", request],
    beside,
    csv,
    depends: [state.at, timeline],
    draw,
  });
  const frame = await call("fetch_rl_episodes", request).catch(() => null);
  return frame ? byRlStep(frame).map(([step]) => step) : [];
}

/** The completions of one RL step, best first. */
function showGeneration(panel, state, run, reward, environment, step) {
  const terms = run.metrics
    .filter((each) => each !== reward && each.scale === "EPISODE" && each.metric.startsWith("terms/"))
    .slice(0, MOST_FACTS);
  const request = {
    ...completionsOf(state, run, reward, environment),
    ended_in: range(AXES.rl_step, step, step),
    attributes: pathsOf(run).slice(0, MOST_FACTS),
    series_summaries: [reward, ...terms].map((each) => summary(each, "avg")),
    texts: run.texts.filter((name) => name !== "prompt"),
    max_episodes: MOST_SIDE_BY_SIDE,
  };
  const draw = (frame) => {
    // After four fixed columns come the attributes, the summaries, which are the last floats, and the texts.
    const end = frame.columns.findLastIndex(({ kind }) => kind === "f") + 1;
    const start = end - request.series_summaries.length;
    const [attributes, [{ values: rewards }, ...results]] = [
      frame.columns.slice(4, start),
      frame.columns.slice(start, end),
    ];
    const isCompletion = ({ name: [name] }) => /^(text\()?completion\)?($|\{)/.test(name);
    const [texts, episodes] = [frame.columns.slice(end), column(frame, "episode")];
    const card = (row) => {
      const facts = [
        ...terms.map(({ metric }, index) => [metric.slice("terms/".length), results[index].values[row], number]),
        ...[...attributes, ...texts.filter((each) => !isCompletion(each))].map((each) => [
          each.name,
          each.values[row],
          verbatim,
        ]),
      ].flatMap(([name, value, format]) => (value == null ? [] : `${name} ${format(value)}`));
      const written = texts.filter(isCompletion).flatMap(({ values }) => values[row] ?? []);
      const score =
        rewards[row] == null
          ? h("b.non-finite", {}, "unscored")
          : h("b", { title: rewards[row] }, number(rewards[row], 4));
      const open = button(`episode ${integer(episodes[row])} ›`, () => openEpisode(environment, episodes[row]));
      const parts = [h("header", {}, score, open), h("pre", {}, written.join("\n")), h("small", {}, facts.join(" · "))];
      return h("article.completion", {}, parts);
    };
    const [total, scored] = [frame.attrs.total_count, rewards.filter(Number.isFinite)];
    const subtitle =
      total > frame.length
        ? `the best ${frame.length} of ${count(total, "completion")}`
        : count(total, "completion") + (scored.length ? `, mean ${reward.metric} ${number(mean(scored), 4)}` : "");
    return { subtitle, content: h("div.generation", {}, rowNumbers(frame).map(card)), warnings: [] };
  };
  panel.element.ariaCurrent = step === state.at ? "true" : null;
  const csv = { texts: run.texts, attributes: pathsOf(run) };
  return panel.show({ title: span("RL step", step), call: ["fetch_rl_episodes", request], csv, draw });
}

export function completionsView() {
  const afresh = { env: null, page: null };
  const search = textBox("Search", "Words of a prompt", (words) => go({ words, ...afresh }, { replace: true }), {
    asYouType: true,
  });
  const filter = textBox("Filter", 'e.g. text(completion) CONTAINS "sorry"', (value) =>
    go({ filter: value, ...afresh }),
  );
  // Not the `series` of the other views, which may be anything, such as a length.
  const rewardChoice = select("Reward", (reward) => go({ reward, page: null }));
  const [labels, data, prompts, prompt] = [labelPicker(), dataToggle(), new Panel("prompts"), new Panel("completions")];
  const generations = Array.from({ length: RL_STEPS_SHOWN + 1 }, () => new Panel("generation"));
  const chosen = h("div.stack");
  prompts.element.classList.add("tall");
  return {
    element: h(
      "div.view",
      {},
      h("div.toolbar", {}, search, rewardChoice, labels, data, filter),
      h("div.split.listed", {}, prompts.element, chosen),
    ),
    update: newestOnly(async (state, run) => {
      const results = run.metrics.filter(({ scale }) => scale === "EPISODE");
      const offered = results.length ? results : run.metrics;
      const reward = offered.find(({ id }) => id === state.reward) ?? offered[0];
      search.set(state.words);
      rewardChoice.set(reward.id, metricOptions(offered));
      filter.set(state.filter);
      labels.update(run.labels, run.picked);
      data.update(run);
      const first = await showPrompts(prompts, state, run, reward);
      const environment = state.env?.[0] ?? first;
      if (environment == null) return keepChildren(chosen, []);
      const steps = spread(await showPrompt(prompt, state, run, reward, environment), state.at);
      keepChildren(
        chosen,
        [prompt, ...generations.slice(0, steps.length)].map(({ element }) => element),
      );
      await Promise.all(
        steps.map((step, index) => showGeneration(generations[index], state, run, reward, environment, step)),
      );
      diagnose(run);
    }),
  };
}
