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

/** As `fill`, but children that stay are not taken off the page, where they would lose their focus and scrolling. */
export function keepChildren(element, children) {
  const wanted = new Set(children);
  for (const child of [...element.childNodes]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (element.children[index] !== child) element.insertBefore(child, element.children[index] ?? null);
  });
}

const FOCUSABLE = "a, button, input, select, summary, video, pre, [tabindex], .scroller, .legend";

/** What tells a control from its neighbours, and stays when the numbers around it change. */
const identityOf = (control) =>
  JSON.stringify([
    control.tagName,
    control.closest("[data-key]")?.dataset.key,
    control.ariaLabel ?? (control.matches("a, button, summary") && control.textContent),
  ]);

/** A function that finds, once `element` has new content, what stands where `old` did. */
function successor(element, old, selector, identify) {
  const identity = identify(old);
  const alike = () => [...element.querySelectorAll(selector)].filter((each) => identify(each) === identity);
  const index = alike().indexOf(old);
  return () => alike()[index];
}

/** As `fill`, for a newer version of the same content: the focus and every scroll position carry over to it. */
export function refill(element, ...children) {
  const { activeElement } = document;
  const focused = element.contains(activeElement) && successor(element, activeElement, FOCUSABLE, identityOf);
  const scrolled = [...element.querySelectorAll("div, pre")]
    .filter((each) => each.scrollTop || each.scrollLeft)
    .map((each) => [successor(element, each, "div, pre", (one) => one.className), each.scrollLeft, each.scrollTop]);
  // A chart gets its size a moment later. Until then the page would be shorter, and scroll up.
  element.style.minHeight = `${element.offsetHeight}px`;
  fill(element, children);
  queueMicrotask(() => {
    element.style.minHeight = "";
    for (const [find, left, top] of scrolled) find()?.scrollTo(left, top);
  });
  if (focused) focused()?.focus({ preventScroll: true });
  return element;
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
