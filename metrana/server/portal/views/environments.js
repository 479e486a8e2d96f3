// The overview of one run: the curve, the odd environments, and the table at the chosen place.

import { h } from "../dom.js";
import { curvePanel } from "../panels/curve.js";
import { environmentTable } from "../panels/environment-table.js";
import { explanationPanel } from "../panels/explanation.js";
import { leadsOf } from "../panels/leads.js";
import { nonFiniteBanner } from "../panels/non-finite.js";
import { heatmapPanel } from "../panels/odd-ones.js";
import { toolbar } from "../panels/toolbar.js";
import { choices } from "../run.js";

// Failing environments end more episodes, so the two means can lie far apart.
const WEIGHTS = "These means count each episode once, as under Episodes. The curve above counts each environment once.";

export function environmentsView() {
  const [tools, banner] = [toolbar(), nonFiniteBanner()];
  const panels = [curvePanel("environment", 240), heatmapPanel(), environmentTable(), explanationPanel(WEIGHTS)];
  const [curve, heatmap, table, why] = panels.map(({ element }) => element);
  table.classList.add("tall");
  return {
    element: h("div.view", {}, tools, banner, h("div.split", {}, h("div.stack", {}, curve, why, heatmap), table)),
    keys: panels[2].keys,
    async update(state, run) {
      const chosen = choices(state, run);
      tools.update(state, run, chosen);
      const leads = leadsOf(state, run, chosen);
      await Promise.all([...panels.map((panel) => panel.update(state, run, chosen, leads)), banner.update(run)]);
      leads.search();
    },
  };
}
