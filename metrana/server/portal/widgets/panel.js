// A titled box that shows one call of QueryClient. Its picture, its CSV and its Python all come from that call.

import { call, post } from "../api.js";
import { button, dialog, failure, fill, h, notice, refill, save } from "../dom.js";
import { newestOnly } from "../newest-only.js";

export class Panel {
  #title = h("h2");
  #subtitle = h("span.subtitle");
  #body = h("div.body", {}, h("div.notice.waiting", {}, "Loading…"));
  #warnings = h("div.warnings");
  #source = null;
  #drawn = null;

  /** `above` stays in place between the title and the content. */
  constructor(name, { tools = [], above = [] } = {}) {
    const python = button("Python", () => showPython(this.#source), { title: "The call that gives this data" });
    const downloadOnce = async () => {
      if (csv.ariaBusy === "true") return;
      Object.assign(csv, { ariaBusy: "true", textContent: "Preparing…" });
      await download(this.#source, name);
      Object.assign(csv, { ariaBusy: "false", textContent: "CSV" });
    };
    const csv = button("CSV", downloadOnce, { title: "Download this data, all pages of it" });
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
   * Shows one call of QueryClient. It is drawn again only if its answer, `beside` or `depends` changed.
   *
   *   call                  [method, arguments, options], or a function that resolves to that
   *   fetched, waiting      in place of `call`: its result from `inBackground`, and what to say while that is null
   *   draw(answer, beside)  gives {content} and optionally {subtitle, note, warnings, csv}
   *   beside()              resolves to what only decorates or leads on, such as the timeline; never a number to show
   *   table                 the path to the CSV's table, within a result that is an object
   *   csv                   arguments that give the CSV more columns, or a function that resolves to them; null cancels
   */
  show = newestOnly(async (job) => {
    this.element.ariaBusy = "true";
    await this.#run(job);
    this.element.ariaBusy = "false";
  });

  async #run({ title, call: wanted, fetched, waiting, draw, beside, table = [], csv, depends }) {
    if (!this.#title.textContent) this.#title.textContent = title;
    if (fetched === null) return this.#clear(title, notice(waiting));
    try {
      if (fetched?.error) throw fetched.error;
      const answering = async () => fetched?.value ?? call(...(Array.isArray(wanted) ? wanted : await wanted()));
      const [answer, decoration] = await Promise.all([answering(), beside?.()]);
      const drawn = JSON.stringify([title, depends, table, decoration]) + answer.text;
      if (drawn === this.#drawn) return;
      const parts = draw(answer, decoration);
      const isTable = Boolean(answer.columns) || table.length > 0 || answer.request.method.endsWith("_attributes");
      this.#source = { answer, table, csv: parts.csv ?? csv, isTable };
      this.#replace(title, { warnings: answer.warnings, ...parts });
      this.#drawn = drawn;
    } catch (error) {
      this.#fail(title, error);
    }
  }

  #clear(title, content) {
    this.#source = this.#drawn = null;
    this.#replace(title, { content, warnings: [] });
  }

  #fail(title, error) {
    this.#clear(title, failure(error));
    if (error.passing) dispatchEvent(new Event("unreachable"));
  }

  /** Changes the subtitle alone. */
  describe(subtitle) {
    this.#subtitle.textContent = this.#subtitle.title = subtitle;
  }

  #replace(title, { content, subtitle = "", note, warnings }) {
    this.#title.textContent = this.#title.title = title;
    this.describe(subtitle);
    const notes = [note].flat().filter(Boolean);
    refill(
      this.#body,
      notes.map((each) => h("p.note", {}, each)),
      content,
    );
    fill(
      this.#warnings,
      [...new Set(warnings)].map((message) => h("p", {}, message)),
    );
    this.element.classList.toggle("sourced", Boolean(this.#source));
    this.element.classList.toggle("tabular", Boolean(this.#source?.isTable));
  }
}

function showPython({ answer: { python }, table }) {
  const [field, ...keys] = table;
  const part = `.${field}${keys.map((key) => `[${JSON.stringify(key)}]`).join("")}`;
  const assignments = field ? [`result = ${python.call}`, `data = result${part}`] : [`data = ${python.call}`];
  const source = [`from metrana.query import ${python.imports.join(", ")}`, "", python.client, ...assignments].join(
    "\n",
  );
  const code = h("pre", {}, source);
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code);
    // The clipboard API is missing from pages served over plain HTTP by another machine.
    await (navigator.clipboard?.writeText(source) ?? document.execCommand("copy"));
    copy.textContent = "Copied";
  });
  dialog("The same data in Python", code, copy);
}

async function download({ answer: { request }, table, csv }, name) {
  try {
    const more = typeof csv === "function" ? await csv() : csv;
    if (more === null) return;
    const whole = { ...request, arguments: { ...request.arguments, ...more }, table };
    save(await (await post("private/csv", whole)).blob(), `${name}.csv`);
  } catch (error) {
    dialog("The download failed", failure(error));
  }
}
