// A titled box that loads its data, draws it, and can show the Python that gives the same data.

import { ask, call, post } from "../api.js";
import { button, dialog, failure, fill, h, save } from "../dom.js";
import { newestOnly } from "../newest-only.js";

export class Panel {
  #title = h("h2");
  #subtitle = h("span.subtitle");
  #body = h("div.body", {}, h("div.notice.waiting", {}, "Loading…"));
  #warnings = h("div.warnings");
  #answers = [];
  #exported = [];
  #drawn = null;

  /** `above` stays in place between the title and the content. */
  constructor(name, { tools = [], above = [] } = {}) {
    const python = button("Python", () => showPython(this.#answers), { title: "The call that gives this data" });
    const csv = button("CSV", () => download(this.#exported, name), { title: "Download this data, all pages of it" });
    const header = h(
      "header",
      {},
      this.#title,
      this.#subtitle,
      h("div.tools", {}, tools, h("span.sources", {}, python, csv)),
    );
    this.element = h("section.panel", { "data-panel": name }, header, above, this.#body, this.#warnings);
  }

  /**
   * Takes {title, load, draw, depends}. `load(call, ask)` fetches, and `draw(loaded)` gives {content} and optionally
   * {subtitle, note, warnings, source, exported}. `source` is the one answer that is shown, where others only led to it,
   * and `exported` are arguments to change for its CSV. It is drawn again only if the answers or `depends` changed.
   */
  show = newestOnly(async (job) => {
    this.element.ariaBusy = "true";
    await this.#run(job);
    this.element.ariaBusy = "false";
  });

  async #run({ title, load, draw, depends }) {
    const asked = [];
    if (!this.#title.textContent) this.#title.textContent = title;
    try {
      const noting =
        (fetch) =>
        (...request) =>
          asked[asked.push(fetch(...request)) - 1];
      const loaded = await load(noting(call), noting(ask));
      const answers = await Promise.all(asked);
      const drawn = JSON.stringify([title, depends]) + answers.map(({ text }) => text).join();
      if (drawn === this.#drawn) return;
      const { source, exported, ...parts } = draw(loaded);
      this.#answers = source ? [source] : answers.filter(({ python }) => python);
      this.#exported = this.#answers
        .filter(({ columns, request }) => columns || request.method.endsWith("_attributes"))
        .map(({ request }) => ({ ...request, arguments: { ...request.arguments, ...exported } }));
      this.#replace(title, { warnings: this.#answers.flatMap(({ attrs }) => attrs?.warnings ?? []), ...parts });
      this.#drawn = drawn;
    } catch (error) {
      this.#answers = this.#exported = [];
      this.#drawn = null;
      this.#replace(title, { content: failure(error), warnings: [] });
      if (error.passing) dispatchEvent(new Event("unreachable"));
    }
  }

  /** Changes the subtitle alone. */
  describe(subtitle) {
    this.#subtitle.textContent = this.#subtitle.title = subtitle;
  }

  #replace(title, { content, subtitle = "", note, warnings }) {
    const { scrollTop = 0, scrollLeft = 0 } = this.#body.querySelector(".scroller") ?? {};
    this.#title.textContent = this.#title.title = title;
    this.describe(subtitle);
    const notes = [note].flat().filter(Boolean);
    fill(
      this.#body,
      notes.map((each) => h("p.note", {}, each)),
      content,
    );
    fill(
      this.#warnings,
      [...new Set(warnings)].map((message) => h("p", {}, message)),
    );
    this.#body.querySelector(".scroller")?.scrollTo(scrollLeft, scrollTop);
    this.element.classList.toggle("sourced", this.#answers.length > 0);
    this.element.classList.toggle("tabular", this.#exported.length > 0);
  }
}

function showPython(answers) {
  const imports = [...new Set(answers.flatMap(({ python }) => python.imports))].sort();
  const calls = answers.map(({ python }, index) => `data${answers.length > 1 ? index + 1 : ""} = ${python.call}`);
  const source = [`from metrana.query import ${imports.join(", ")}`, "", answers[0].python.client, ...calls].join("\n");
  const code = h("pre", {}, source);
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code);
    // The clipboard API is missing from pages served over plain HTTP by another machine.
    await (navigator.clipboard?.writeText(source) ?? document.execCommand("copy"));
    copy.textContent = "Copied";
  });
  dialog("The same data in Python", code, copy);
}

async function download(requests, name) {
  try {
    save(await (await post("private/csv", requests)).blob(), `${name}.csv`);
  } catch (error) {
    dialog("The download failed", failure(error));
  }
}
