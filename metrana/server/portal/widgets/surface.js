// What charts and the heatmap share: an element that draws at its own width, and a tooltip.

import { fill, h } from "../dom.js";

// Where the mouse is, so that a drawing made anew under it can show its tooltip at once.
let mouse = null;
addEventListener("pointermove", ({ pointerType, clientX, clientY }) => {
  mouse = pointerType === "mouse" ? { clientX, clientY } : null;
});
document.documentElement.addEventListener("pointerleave", () => (mouse = null));

class Surface extends HTMLElement {
  #observer = new ResizeObserver(() => this.#paint());
  #width = 0;
  #undraw = null;

  connectedCallback() {
    this.#paint();
    this.#observer.observe(this);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
    this.#undraw?.();
    this.#undraw = null;
    this.#width = 0;
  }

  repaint() {
    this.#width = 0;
    if (this.isConnected) this.#paint();
  }

  #paint() {
    if (!this.clientWidth || this.clientWidth === this.#width) return;
    this.#width = this.clientWidth;
    // Its height is kept meanwhile, or the page would scroll when it is empty for a moment.
    this.style.minHeight = `${this.clientHeight}px`;
    this.#undraw?.();
    this.#undraw = this.draw(fill(this), this.#width);
    queueMicrotask(() => (this.style.minHeight = ""));
    // In the next frame, by when the drawing and all above it have their sizes.
    requestAnimationFrame(() => {
      const pointed = mouse && document.elementFromPoint(mouse.clientX, mouse.clientY);
      if (this.contains(pointed)) pointed.dispatchEvent(new MouseEvent("mousemove", mouse));
    });
  }
}

customElements.define("drawing-surface", Surface);

/** `draw(element, width)` may return a function that frees what it made. */
export const surface = (draw) => h("drawing-surface", { draw });

export function tooltip(parent) {
  const element = parent.appendChild(h("div.tooltip", { hidden: true }));
  return {
    hide: () => (element.hidden = true),
    show(x, y, ...content) {
      fill(element, content).hidden = false;
      const fitsRight = x + 16 + element.offsetWidth < parent.clientWidth;
      element.style.left = `${Math.max(0, fitsRight ? x + 16 : x - 16 - element.offsetWidth)}px`;
      element.style.top = `${Math.max(0, Math.min(y - 12, parent.clientHeight - element.offsetHeight))}px`;
    },
  };
}
