// Colours. Values run through blues, and faults are orange and yellow: every common form of colour
// blindness keeps those apart.

import * as state from "./state.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

// After Okabe and Ito's palette, without the vermilion and yellow that mark NaN and Inf here.
// Green and wine look alike in hue to most colour-blind people, so they differ in lightness.
const RUNS = {
  light: ["#0b62c4", "#c98500", "#009e73", "#8a2358", "#4fb3e8", "#23262c"],
  dark: ["#4a90f5", "#e6a93c", "#4fdcaa", "#c4547c", "#9fdcff", "#ffffff"],
};
const HUES = 5; // the neutral after them is for a run whose own colour is taken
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
