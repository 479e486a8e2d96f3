// Light or dark: the system's choice until the user makes one.

const KEY = "metrana-theme";
const COLORS = 10;
const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const listeners = [];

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

export const lineColor = (index) => token(`line-${index % COLORS}`);

system.onchange = apply;
apply();
