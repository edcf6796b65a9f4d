// From a value to its colour, and the legend that says so.

import { h } from "../dom.js";
import * as format from "../format.js";
import { isDark, ramp } from "../theme.js";

/** @typedef {"log" | "linear" | "diverging" | "ratio"} Kind "ratio" diverges from 1, by factors. */
/** @typedef {ReturnType<typeof colorScale>} Scale */

const SHADES = 129;
const LEAST_FACTOR = 2; // between the ends of a log scale
// Teal against purple, since orange and yellow are kept for NaN and Inf. A bluer purple would look
// teal to people with tritanopia.
const DIVERGING = {
  light: ["#00564d", "#27a094", "#9bd8cd", "#edf0f4", "#c9aeee", "#8a50c8", "#4d1080"],
  dark: ["#a5f2e0", "#35b8a6", "#1f6868", "#232934", "#633f9e", "#a874ee", "#e2bcff"],
};

/**
 * @param {Kind} kind
 * @param {ArrayLike<number>} values
 * @param {[number, number]} [domain]
 */
export function colorScale(kind, values, domain) {
  const isLog = kind === "log" || kind === "ratio";
  const diverges = kind === "diverging" || kind === "ratio";
  const forth = isLog ? (/** @type {number} */ value) => Math.log(Math.abs(value)) : Number;
  let [low, high] = extent(domain ?? values, forth);
  if (kind === "log") low = Math.min(low, high - Math.log(LEAST_FACTOR));
  if (diverges) {
    high = Math.max(-low, high) || 1;
    low = -high;
  }
  const stops = diverges ? DIVERGING[isDark() ? "dark" : "light"] : ramp();
  const shades = Array.from({ length: SHADES }, (_, index) => blend(stops, index / (SHADES - 1)));
  const factor = format.number(Math.exp(high), 2);
  const back = isLog ? Math.exp : Number;
  return {
    stops,
    kind,
    /** From 0 to 1. @param {number} value */
    place(value) {
      const place = (forth(value) - low) / (high - low);
      return Number.isNaN(place) ? 0.5 : Math.min(Math.max(place, 0), 1);
    },
    /** @param {number} place */
    shade: (place) => shades[Math.round(place * (SHADES - 1))],
    ends: kind === "ratio" ? [`÷${factor}`, `×${factor}`] : format.ends(back(low), back(high), 2),
  };
}

/** @param {Scale} scale @param {string} title @param {boolean} hasFlags */
export function legend({ stops, kind, ends }, title, hasFlags) {
  const bar = h("i", { class: "bar", style: `background:linear-gradient(90deg,${stops.join()})` });
  return [
    h("span", { class: "title" }, title),
    h("span", {}, ends[0], bar, ends[1], kind === "log" && " (log)"),
    hasFlags && h("span", {}, h("i", { class: "nan" }), "NaN"),
    hasFlags && h("span", {}, h("i", { class: "inf" }), "Inf"),
  ];
}

/** @param {ArrayLike<number>} values @param {(value: number) => number} forth */
function extent(values, forth) {
  let [low, high] = [Infinity, -Infinity];
  for (let index = 0; index < values.length; index++) {
    const value = forth(values[index]);
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return low <= high ? [low, high] : [0, 0];
}

/** @param {string[]} stops As #rrggbb. @param {number} place */
function blend(stops, place) {
  const index = Math.min(Math.floor(place * (stops.length - 1)), stops.length - 2);
  const fraction = place * (stops.length - 1) - index;
  const channels = [1, 3, 5].map((at) => {
    const [a, b] = [0, 1].map((next) => Number.parseInt(stops[index + next].slice(at, at + 2), 16));
    return Math.round(a + (b - a) * fraction);
  });
  return `rgb(${channels.join()})`;
}
