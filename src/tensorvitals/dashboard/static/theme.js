// Colours. Values run through blues, and faults are orange and yellow: every common form of colour
// blindness keeps those apart.

import * as state from "./state.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

// After Okabe and Ito's palette, without the vermilion and yellow that mark NaN and Inf here.
const RUNS = {
  light: ["#0072b2", "#c98500", "#009e73", "#b9599a", "#3aa5e0", "#4b4f58"],
  dark: ["#4aa8ee", "#e6a93c", "#2fc79a", "#e08fc0", "#a5dcfa", "#c3c8d2"],
};
const HUES = 5; // the grey after them is for a run whose own colour is taken
// From small to large, evenly in lightness. Small values fade into the page.
const RAMP = ["#eef6f3", "#b9e0d8", "#6fc0c8", "#3793bd", "#2c62a6", "#2d3379", "#191538"];

export function isDark() {
  const chosen = state.get("theme");
  return chosen ? chosen === "dark" : prefersDark.matches;
}

/** @param {() => void} listener */
export function onSystemChange(listener) {
  prefersDark.addEventListener("change", listener);
}

/** A variable of style.css, such as "text", "faint", "line", "nan" or "inf". @param {string} name */
export function color(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** The stops of the sequential scale. */
export function ramp() {
  return isDark() ? RAMP.toReversed() : RAMP;
}

/** Colours for things that have no order. */
export function palette() {
  return RUNS[isDark() ? "dark" : "light"];
}

/**
 * A run's colour comes from its name, so it stays the same, unless a run that was chosen earlier
 * has it.
 * @param {string} run
 */
export function runColor(run) {
  const colors = palette();
  /** @type {Set<number>} */
  const taken = new Set();
  for (const name of state.all("run")) {
    let index = hash(name) % HUES;
    while (taken.has(index) && taken.size < colors.length) index = (index + 1) % colors.length;
    if (name === run) return colors[index];
    taken.add(index);
  }
  return colors[hash(run) % HUES];
}

/** @param {string} text */
function hash(text) {
  return [...text].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 1_000_003, 7);
}
