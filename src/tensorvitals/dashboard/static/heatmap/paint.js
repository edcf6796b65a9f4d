// Paints the rows that are in view, so the number of rows costs nothing.

import { color } from "../theme.js";

/** @typedef {import("../heatmap.js").Options} Options */
/** @typedef {{top: number, width: number, height: number, rowHeight: number}} Frame In CSS pixels. */

export const NAN = 1;
export const INF = 2;
const LEAST_CELL = 2;
const LEAST_FAULT = 5;

/** @param {Options} options @param {Frame} frame */
export function rowsInView({ rows }, { top, height, rowHeight }) {
  const first = Math.floor(top / rowHeight);
  const end = Math.min(Math.ceil((top + height) / rowHeight), rows);
  return Array.from({ length: Math.max(end - first, 0) }, (_, index) => first + index);
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Options} options
 * @param {import("./scale.js").Scale} scale
 * @param {Frame} frame
 */
export function paint(canvas, options, scale, frame) {
  const { columns, values, flags } = options;
  const pixels = (/** @type {number} */ length) => Math.round(length * devicePixelRatio);
  canvas.width = pixels(frame.width);
  canvas.height = pixels(frame.height);
  const pen = canvas.getContext("2d");
  if (!pen) return;
  const left = (/** @type {number} */ column) => Math.round((column * canvas.width) / columns);
  const group = Math.ceil((columns * LEAST_CELL) / frame.width);
  const [nan, inf] = [color("nan"), color("inf")];
  const gap = frame.rowHeight >= 10 ? 1 : 0;

  for (const row of rowsInView(options, frame)) {
    const y = pixels(row * frame.rowHeight - frame.top);
    const height = pixels((row + 1) * frame.rowHeight - frame.top - gap) - y;
    const places = Array.from({ length: columns }, (_, column) => {
      const value = values[row * columns + column];
      return Number.isNaN(value) ? Number.NaN : scale.place(value);
    });
    outstanding(places, group).forEach((place, index) => {
      if (Number.isNaN(place)) return;
      const x = left(index * group);
      pen.fillStyle = scale.shade(place);
      pen.fillRect(x, y, left((index + 1) * group) - x, height);
    });
    for (const fault of flags ? [INF, NAN] : []) {
      for (let column = 0; column < columns; column++) {
        if (!((flags?.[row * columns + column] ?? 0) & fault)) continue;
        const natural = left(column + 1) - left(column);
        const width = Math.max(natural, pixels(LEAST_FAULT));
        const centred = left(column) - Math.floor((width - natural) / 2);
        const x = Math.min(Math.max(centred, 0), canvas.width - width);
        pen.fillStyle = fault === NAN ? nan : inf;
        pen.fillRect(x, y, width, height);
        if (fault === NAN) continue;
        // A dark stripe tells Inf from NaN without hue.
        pen.fillStyle = "#000a";
        pen.fillRect(x, y + Math.round(height * 0.4), width, Math.max(Math.round(height / 5), 1));
      }
    }
  }
}

/** Of each `group` places, the one furthest from the row's mean. @param {number[]} places @param {number} group */
function outstanding(places, group) {
  if (group === 1) return places;
  const known = places.filter((place) => !Number.isNaN(place));
  const mean = known.reduce((sum, place) => sum + place, 0) / known.length;
  const kept = new Array(Math.ceil(places.length / group)).fill(Number.NaN);
  places.forEach((place, column) => {
    const at = Math.floor(column / group);
    const isFurther = Math.abs(place - mean) > Math.abs(kept[at] - mean);
    if (isFurther || Number.isNaN(kept[at])) kept[at] = place;
  });
  return kept;
}
