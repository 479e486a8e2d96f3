// How the user wants each chart drawn. It outlasts a redraw and a reload, and ends with the tab.

const KEY = "metrana-looks";
const PLAIN = { smoothing: 0, log: false, trim: false };
const stored = JSON.parse(sessionStorage.getItem(KEY)) ?? {};
const own = new Map(stored.own);
let shared = stored.shared ?? PLAIN;
const zooms = new Map();

export const lookOf = (title) => own.get(title) ?? shared;

/** With no title, the look becomes that of every chart. */
export function setLook(title, look) {
  if (title == null) {
    own.clear();
    shared = look;
  } else own.set(title, look);
  sessionStorage.setItem(KEY, JSON.stringify({ shared, own: [...own] }));
  for (const figure of document.querySelectorAll("figure.chart")) {
    if (title == null || figure.chartTitle === title) figure.repaint();
  }
}

/** The x range of one chart. `place` is any JSON that tells it from others; `onchange` may load finer data. */
export function zoomAt(place, onchange) {
  const key = JSON.stringify(place);
  return {
    get range() {
      return zooms.get(key);
    },
    set(range) {
      zooms.set(key, range);
      onchange?.();
    },
  };
}
