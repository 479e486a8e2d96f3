// How the user wants each chart drawn. Its look ends with the tab; its zoom and its size are in the URL.

import { current, go, onChange } from "../state.js";

const KEY = "metrana-looks";
const PLAIN = { smoothing: 0, log: false, trim: false };
const stored = JSON.parse(sessionStorage.getItem(KEY)) ?? {};
const own = new Map(stored.own);
let shared = stored.shared ?? PLAIN;

const charts = () => [...document.querySelectorAll("figure.chart")];

export const lookOf = (title) => own.get(title) ?? shared;

/** With no title, the look becomes that of every chart. */
export function setLook(title, look) {
  if (title == null) {
    own.clear();
    shared = look;
  } else own.set(title, look);
  sessionStorage.setItem(KEY, JSON.stringify({ shared, own: [...own] }));
  for (const figure of charts()) {
    if (title == null || figure.chartTitle === title) figure.repaint();
  }
}

/** A zoom as the URL holds it: `name:first:last`. */
function readZoom(text) {
  const [, name, ...ends] = /^(.*):(\d+):(\d+)$/s.exec(text) ?? [];
  return { name, range: Number(ends[0]) < Number(ends[1]) ? ends.map(Number) : undefined };
}

/** The x range of a chart, kept in the URL. Charts with the same `place`, a list of words, zoom together. */
export function zoomAt(place) {
  const name = place.join("/");
  return {
    name,
    get range() {
      return current()
        .zoom?.map(readZoom)
        .find((zoom) => zoom.name === name)?.range;
    },
    set(range) {
      // Those of charts that have left the page would pile up in the URL.
      const shown = new Set(charts().map(({ zoomName }) => zoomName));
      shown.delete(name);
      const others = (current().zoom ?? []).filter((text) => shown.has(readZoom(text).name));
      const zoom = range ? [...others, [name, ...range].join(":")] : others;
      go({ zoom: zoom.length ? zoom : null });
    },
  };
}

/** Whether the panel of the chart with this title fills the window. */
export const isEnlarged = (title) => current().large === title;

export const enlarge = (title) => go({ large: title }, { replace: title == null });

onChange(() => charts().forEach((figure) => figure.followAddress()));

// As a dialog would, an enlarged panel closes on Escape or on a click beside it.
const foremost = () => !document.querySelector("dialog[open]") && document.querySelector(".panel:has(.chart.enlarged)");
addEventListener("keydown", ({ key }) => key === "Escape" && foremost() && enlarge(null));
addEventListener(
  "click",
  (click) => {
    if (!foremost() || foremost().contains(click.target)) return;
    click.preventDefault();
    click.stopPropagation();
    enlarge(null);
  },
  { capture: true },
);
