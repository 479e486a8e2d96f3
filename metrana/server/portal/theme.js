// Light or dark: the system's choice until the user makes one.

const KEY = "metrana-theme";
const COLORS = 10;
const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const listeners = [];
const mixer = document.createElement("canvas").getContext("2d");

function apply() {
  root.dataset.theme = localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");
  for (const listener of listeners) listener();
}

export function toggleTheme() {
  localStorage.setItem(KEY, root.dataset.theme === "dark" ? "light" : "dark");
  apply();
}

export const onThemeChange = (listener) => listeners.push(listener);

/** A variable of base.css, for canvases, which cannot refer to one. */
export const token = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();

/** Six-digit hex. Beyond the theme's own colours, hues are a golden angle apart. */
export function lineColor(index) {
  if (index < COLORS) return token(`line-${index}`);
  mixer.fillStyle = `hsl(${(index * 137.5) % 360} 60% ${(root.dataset.theme === "dark" ? 58 : 36) + 7 * (index % 3)}%)`;
  return mixer.fillStyle;
}

system.onchange = apply;
apply();
