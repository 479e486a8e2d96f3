// For language models: each prompt is an environment, and its completions are shown side by side, through training.

import { column, rowNumbers, rowsByValue, take } from "../api.js";
import { ordering, pathsOf, summaryColumn } from "../columns.js";
import { button, h, notice } from "../dom.js";
import { count, integer, number, span, verbatim } from "../format.js";
import { mixingNote } from "../labels.js";
import { openEpisode } from "../navigation.js";
import { newestOnly } from "../newest-only.js";
import { labelPicker } from "../panels/label-picker.js";
import { dataToggle } from "../panels/toolbar.js";
import { choices } from "../run.js";
import { allOf, attribute, containing, summary } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { textBox } from "../widgets/controls.js";
import { zoomAt } from "../widgets/looks.js";
import { Panel } from "../widgets/panel.js";
import { pager, table } from "../widgets/table.js";

const PAGE = 25;
const RL_STEPS_SHOWN = 4;
const MOST_SIDE_BY_SIDE = 64;
const MOST_FACTS = 8;

const textOf = (texts, name) => texts.find((each) => each.name.split("{")[0] === name)?.text;
const mean = (values) => values.reduce((total, value) => total + value, 0) / values.length;

/** The filter is judged for each completion, so a prompt's mean and count are of those that pass. */
async function showPrompts(panel, state, run, { series }) {
  const reward = summaryColumn(series, "avg");
  const order = ordering(state, [reward], reward);
  const page = state.page ?? 0;
  const filter = allOf(state.filter, state.words && `text(prompt) ~= ${containing(state.words)}`);
  const request = { ...run.scope, series: reward.text, filter, group_by: attribute("environment_id") };
  let first;
  const load = async (call, ask) => {
    const frame = await call("aggregate_rl_episodes", request, {
      max_series: Math.max(1, run.info.environments_count),
    });
    const [ids, means, counts] = frame.columns.map(({ values }) => values);
    const ranked = rowNumbers(frame).sort((a, b) => (means[a] - means[b]) * (order.descending ? -1 : 1));
    const rows = ranked.slice(page * PAGE, (page + 1) * PAGE);
    const names = take(ids, rows);
    [first] = names;
    const { value: texts } = await ask("private/texts", { ...run.scope, episodes: names.map((name) => [name, null]) });
    const columns = [
      { label: "prompt", values: names.map((name, row) => textOf(texts[row], "prompt") ?? name) },
      { label: reward.label, sort: reward.key, values: take(means, rows), bar: true },
      { label: "n", values: take(counts, rows) },
    ];
    return { names, columns, total: frame.length };
  };
  const draw = ({ names, columns, total }) => {
    if (!total) return { content: notice("No prompt matches", "Loosen the search or the filter.") };
    const open = (row) => go({ env: [names[row]], pin: null, episode: null });
    const rows = table(columns, rowNumbers(names), { order, marked: names.indexOf(state.env?.[0] ?? first), open });
    return { content: [rows, pager(page, PAGE, total)], subtitle: "over the whole run", note: mixingNote(series) };
  };
  await panel.show({ title: "Prompts", depends: [order, page, state.env], load, draw });
  return first;
}

/** The first and the last of the RL steps, some evenly between them, and the one that was chosen. */
function spread(steps, chosen) {
  const share = (index) => steps[Math.round((index * (steps.length - 1)) / (RL_STEPS_SHOWN - 1))];
  const nearest = chosen == null ? [] : [steps.findLast((step) => step <= chosen) ?? steps[0]];
  const shown = [...nearest, ...Array.from({ length: RL_STEPS_SHOWN }, (_, index) => share(index))];
  return steps.length ? [...new Set(shown)].sort((a, b) => a - b) : [];
}

function showCompletions(panel, state, run, { series }, environment) {
  const terms = run.metrics
    .filter(({ scale, metric }) => scale === "EPISODE" && metric.startsWith("terms/"))
    .slice(0, MOST_FACTS);
  const paths = pathsOf(run).slice(0, MOST_FACTS);
  const request = {
    ...run.scope,
    environments: [environment],
    filter: state.filter,
    order_by: `${summary(series, "avg")} DESC`,
    attributes: paths,
    series_summaries: [...new Set([series, ...terms])].map((each) => summary(each, "avg")),
  };
  const load = async (call, ask) => {
    const frame = await call("fetch_rl_episodes", request);
    const groups = rowsByValue(column(frame, "last_rl_step"));
    const steps = [...groups.keys()].sort((a, b) => a - b);
    const rows = spread(steps, state.at).flatMap((step) => groups.get(step).slice(0, MOST_SIDE_BY_SIDE));
    const episodes = rows.map((row) => [environment, column(frame, "episode")[row]]);
    const { value } = await ask("private/texts", { ...run.scope, episodes });
    return { frame, groups, steps, texts: new Map(rows.map((row, index) => [row, value[index]])) };
  };
  const draw = ({ frame, groups, steps, texts }) => {
    if (!frame.length) return { content: notice("No completions here", "Loosen the filter.") };
    const results = frame.columns.slice(-request.series_summaries.length);
    const attributes = frame.columns.slice(-results.length - paths.length, -results.length);
    const [rewards, episodes] = [results[0].values, column(frame, "episode")];
    const finite = (step) =>
      groups
        .get(step)
        .map((row) => rewards[row])
        .filter(Number.isFinite);
    const others = terms.filter((term) => term !== series);
    const card = (row) => {
      const facts = [
        ...others.map(({ metric }, index) => [metric.slice("terms/".length), results[index + 1].values[row], number]),
        ...paths.map((path, index) => [path, attributes[index].values[row], verbatim]),
      ];
      const open = button(`episode ${integer(episodes[row])} ›`, () => openEpisode(environment, episodes[row]));
      return h(
        "article.completion",
        {},
        h("header", {}, h("b", {}, number(rewards[row], 4)), open),
        h("pre", {}, textOf(texts.get(row), "completion") ?? ""),
        h(
          "small",
          {},
          facts
            .filter(([, value]) => value != null)
            .map(([name, value, format]) => `${name} ${format(value)}`)
            .join(" · "),
        ),
      );
    };
    const group = (step) => {
      const rows = groups.get(step);
      const size =
        rows.length > MOST_SIDE_BY_SIDE
          ? `the best ${MOST_SIDE_BY_SIDE} of ${integer(rows.length)}`
          : count(rows.length, "completion");
      const heading = h(
        "h3",
        {},
        span("RL step", step),
        h("span", {}, ` ${size}, mean ${number(mean(finite(step)), 4)}`),
      );
      return h(
        "section.generation",
        { "aria-current": step === state.at ? "true" : null },
        heading,
        h("div", {}, rows.slice(0, MOST_SIDE_BY_SIDE).map(card)),
      );
    };
    const [y, low, high] = [mean, (all) => Math.min(...all), (all) => Math.max(...all)].map((reduce) =>
      steps.map((step) => reduce(finite(step))),
    );
    const curve = chart([{ label: series.metric, color: lineColor(0), x: steps, y, low, high }], {
      title: `${series.metric} of the prompt`,
      height: 130,
      noun: "RL step",
      zoom: zoomAt([run.uid, environment]),
      selected: state.at == null ? undefined : [state.at, state.at],
      onpick: (at) => go({ at, until: at }),
    });
    const prompt = h("pre.prompt", {}, textOf([...texts.values()].flat(), "prompt") ?? environment);
    const subtitle = `of ${environment}: mean, worst and best in ${count(steps.length, "RL step")}; click to add one`;
    const exported = { texts: run.texts, attributes: pathsOf(run) };
    return { subtitle, exported, content: [prompt, curve, spread(steps, state.at).map(group)] };
  };
  return panel.show({ title: "Completions", depends: [environment, state.at], load, draw });
}

export function completionsView() {
  const search = textBox(
    "Search",
    "Words of a prompt",
    (words) => go({ words, env: null, page: null }, { replace: true }),
    { asYouType: true },
  );
  const filter = textBox("Filter", 'e.g. text(completion) CONTAINS "sorry"', (value) =>
    go({ filter: value, env: null, page: null }),
  );
  const [labels, data, prompts, completions] = [
    labelPicker(),
    dataToggle(),
    new Panel("prompts"),
    new Panel("completions"),
  ];
  prompts.element.classList.add("tall");
  return {
    element: h(
      "div.view",
      {},
      h("div.toolbar", {}, search, labels, data, filter),
      h("div.split.listed", {}, prompts.element, completions.element),
    ),
    update: newestOnly(async (state, run) => {
      const results = run.metrics.filter(({ scale }) => scale === "EPISODE");
      const chosen = choices(state, run, results.length ? results : run.metrics);
      search.set(state.words);
      filter.set(state.filter);
      labels.update(run.labels, run.picked);
      data.update(run);
      const first = await showPrompts(prompts, state, run, chosen);
      const environment = state.env?.[0] ?? first;
      completions.element.hidden = environment == null;
      if (environment != null) await showCompletions(completions, state, run, chosen, environment);
    }),
  };
}
