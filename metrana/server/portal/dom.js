// Builds elements. Text only ever becomes text nodes, so no name from a store can become markup.

export function h(tagAndClasses, properties = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (value == null) continue;
    if (name === "style") Object.assign(element.style, value);
    // Not as a property, where a handler that happens to return false would cancel the event.
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.includes("-") || name === "list") element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** As `fill`, but leaves the element alone if these are its children already. */
export function keepChildren(element, children) {
  const isSame = children.length === element.children.length && children.every((c, i) => c === element.children[i]);
  if (!isSame) fill(element, children);
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export const button = (label, onclick, properties = {}) =>
  h("button", { type: "button", onclick, ...properties }, label);

export const swatch = (color) => h("i.swatch", { style: { background: color } });

/** What stands in for a chart or a table: what happened, then what to do about it. */
export const notice = (title, ...advice) => h("div.notice", {}, h("strong", {}, title), h("div", {}, advice));

export const failure = (error) =>
  h("div.notice.error", { role: "alert" }, h("pre", {}, error.message), error.advice && h("div", {}, error.advice));

export function dialog(title, ...content) {
  const onclick = ({ target }) => target === element && element.close();
  const element = h("dialog", { onclick, onclose: () => element.remove(), "aria-label": title });
  const header = h(
    "header",
    {},
    h("h2", {}, title),
    button("Close", () => element.close()),
  );
  document.body.append(fill(element, h("div", {}, header, content)));
  element.showModal();
  return element;
}
