// Colours. Values run through blues, and faults are orange and yellow: every common form of colour
// blindness keeps those apart.

import { h } from "./dom.js";
import * as state from "./state.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

// Within each six, colour-blind people can tell all apart, so the second six get dashes. The first
// follow Okabe and Ito's palette, without the vermilion and yellow that mark NaN and Inf here.
const COLORS = {
  light: [
    ...["#0b62c4", "#c98500", "#009e73", "#8a2358", "#4fb3e8", "#23262c"],
    ...["#8f4fe0", "#e0405a", "#7fb800", "#f07ec0", "#6b3d12", "#0a7480"],
  ],
  dark: [
    ...["#4a90f5", "#e6a93c", "#4fdcaa", "#c4547c", "#9fdcff", "#ffffff"],
    ...["#a070ff", "#f0454f", "#b4e33d", "#ff9ad5", "#c9a58a", "#148f96"],
  ],
};
const GROUP = 6;
const HUES = 4; // a name chooses among these
const [SECOND_BLUE, NEUTRAL] = [4, 5];
const DASHES = [undefined, [6, 3], [2, 2], [9, 2, 2, 2]];
const MARKERS = [undefined, "square", "hollow", "hollow square"];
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
  return COLORS[isDark() ? "dark" : "light"];
}

/** The colour, dashes and marker of one of many lines or classes. The first 48 all differ. @param {number} index */
export function styleAt(index) {
  const colors = palette();
  const pattern = Math.floor(index / GROUP) % DASHES.length;
  const round = Math.floor(index / (GROUP * DASHES.length));
  const color = colors[(index + round * GROUP) % colors.length];
  return { color, dash: DASHES[pattern], marker: MARKERS[pattern] };
}

/** The style of each chosen run, as an index for `styleAt`. @type {Map<string, number>} */
const indices = new Map();
try {
  // They depend on the order of choosing, which the URL does not keep.
  for (const [name, index] of JSON.parse(sessionStorage.runStyles ?? "[]"))
    indices.set(name, index);
  addEventListener("pagehide", () => {
    sessionStorage.runStyles = JSON.stringify([...indices]);
  });
} catch {
  // A notebook's frame may have no storage.
}

/**
 * A run's part of a `Line`. Its style comes from its name, unless a run that was chosen earlier has
 * that one. It keeps it while it is chosen, whichever others are added, dropped or put in focus,
 * unless it is a style that only many runs need.
 * @param {string} run
 */
export function runStyle(run) {
  const chosen = state.all("run");
  for (const [name, index] of indices) {
    // A run that is left alone has no need of dashes, nor have a few runs of two blues.
    const isNeedless =
      index === SECOND_BLUE ? chosen.length < GROUP : chosen.length === 1 && index >= GROUP;
    if (!chosen.includes(name) || isNeedless) indices.delete(name);
  }
  for (const name of chosen.filter((one) => !indices.has(one))) {
    const taken = new Set(indices.values());
    const hues = Array.from({ length: HUES }, (_, at) => (hash(name) + at) % HUES);
    const free = [...hues, NEUTRAL, ...chosen.keys()].find((index) => !taken.has(index));
    indices.set(name, free ?? 0);
  }
  const { color, dash } = styleAt(indices.get(run) ?? hash(run) % HUES);
  return { run, color, dash };
}

/** @param {string} run */
export function runColor(run) {
  return runStyle(run).color;
}

/** A short piece of a line, for legends and chips. @param {{color: string, dash?: number[]}} style */
export function swatch({ color, dash }) {
  let end = 0;
  const stops = dash?.map((length, at) => {
    end += length;
    return `${at % 2 ? "transparent" : "black"} 0 ${end}px`;
  });
  const mask = stops ? `;mask:repeating-linear-gradient(90deg,${stops.join()})` : "";
  return h("i", { class: "dot swatch", style: `background:${color}${mask}` });
}

/** @param {string} text */
function hash(text) {
  return [...text].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 1_000_003, 7);
}
