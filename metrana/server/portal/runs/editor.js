// The dialog in which a run's tags and notes are changed.

import { call, forget, inProject, post } from "../api.js";
import { button, dialog, fill, h } from "../dom.js";
import { current, refresh } from "../state.js";
import { lookAgain } from "../store.js";

export async function editRun({ name, uid }) {
  const attributes = new Map((await call("list_run_attributes", { run: name })).value);
  const [tagsBefore, notesBefore] = [attributes.get("sys/tags") ?? [], attributes.get("sys/notes") ?? ""];
  const tags = new Set(tagsBefore);
  const [chips, fault] = [h("div.chips"), h("p.fault", { role: "alert" })];
  const notes = h("textarea", { value: notesBefore, rows: 7, "aria-label": "Notes" });
  // A text area turns every kind of line break into one.
  const untouched = notes.value;
  const adding = h("input", { type: "search", placeholder: "Add a tag", "aria-label": "Add a tag" });

  function drawTags() {
    const chip = (tag) => {
      const remove = () => tags.delete(tag) && drawTags();
      return h("span.chip", {}, tag, button("✕", remove, { "aria-label": `Remove ${tag}` }));
    };
    fill(chips, [...tags].map(chip), adding);
    adding.focus();
  }
  function addTyped() {
    if (adding.value.trim()) tags.add(adding.value.trim());
    adding.value = "";
    drawTags();
  }
  adding.addEventListener("keydown", ({ key, isComposing }) => key === "Enter" && !isComposing && addTyped());

  // Only what was changed here is sent, so that others' changes meanwhile stay.
  async function save() {
    addTyped();
    const changes = {
      add: [...tags].filter((tag) => !tagsBefore.includes(tag)),
      remove: tagsBefore.filter((tag) => !tags.has(tag)),
      ...(notes.value !== untouched && { notes: notes.value, notesBefore }),
    };
    try {
      await post("edit", inProject({ uid, ...changes }));
      await lookAgain(current());
    } catch (error) {
      fault.textContent = error.message;
      return forget();
    }
    box.close();
    refresh();
  }

  const field = (label, control) => h("div.field", {}, h("span", {}, label), control);
  const saving = button("Save", save, { className: "accented" });
  const box = dialog(name, h("div.editor", {}, field("Tags", chips), field("Notes", notes), fault, saving));
  // A click beside the dialog would close it, with all that was typed.
  box.addEventListener("click", (event) => event.target === box && event.stopImmediatePropagation(), { capture: true });
  drawTags();
}
