// Light or dark: the system's choice, until a person makes their own.

import { whenSized } from "./dom.js";

const KEY = "warpwatch-theme", system = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement;
let chosen = null;
try {
  chosen = localStorage.getItem(KEY);
} catch {
  // Storage is blocked, so the choice lasts for this visit.
}

function apply() {
  root.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
  for (const node of document.querySelectorAll("[data-painted]")) node.dispatchEvent(new Event("themechange"));
}

export function switchTheme() {
  chosen = root.dataset.theme === "dark" ? "light" : "dark";
  apply();
  localStorage.setItem(KEY, chosen);
}

/** A colour as it is now. Read it while painting; one that is kept should be `themed`. */
export const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();

/** A colour that follows the theme, for a style or a plot. A canvas needs it `resolved`. */
export const themed = (name) => `var(--${name})`;
export const resolved = (text) => text.replace(/^var\(--([\w-]+)\)$/, (_, name) => colour(name));

/** Like `whenSized`, and it paints again when the theme changes. */
export function painted(node, paint) {
  let width;
  node.dataset.painted = "";
  node.addEventListener("themechange", () => width && paint(width));
  return whenSized(node, (now) => paint((width = now)));
}

system.addEventListener("change", apply);
apply();
