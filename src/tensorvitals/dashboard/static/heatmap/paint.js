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
 * @param {number[][]} edges The left and right of each column.
 */
export function paint(canvas, options, scale, frame, edges) {
  const { columns, values, flags } = options;
  const pixels = (/** @type {number} */ length) => Math.round(length * devicePixelRatio);
  canvas.width = pixels(frame.width);
  canvas.height = pixels(frame.height);
  const pen = canvas.getContext("2d");
  if (!pen) return;
  const groups = grouped(edges);
  const [nan, inf] = [color("nan"), color("inf")];
  const gap = frame.rowHeight >= 10 ? 1 : 0;

  for (const row of rowsInView(options, frame)) {
    const y = pixels(row * frame.rowHeight - frame.top);
    const height = pixels((row + 1) * frame.rowHeight - frame.top - gap) - y;
    const places = Array.from({ length: columns }, (_, column) => {
      const value = values[row * columns + column];
      return Number.isNaN(value) ? Number.NaN : scale.place(value);
    });
    const known = places.filter((place) => !Number.isNaN(place));
    const mean = known.reduce((sum, place) => sum + place, 0) / known.length;
    for (const { start, end, left, right } of groups) {
      const place = furthest(places.slice(start, end), mean);
      if (Number.isNaN(place)) continue;
      const width = Math.max(pixels(right) - pixels(left), pixels(LEAST_CELL));
      pen.fillStyle = scale.shade(place);
      pen.fillRect(Math.min(pixels(left), canvas.width - width), y, width, height);
    }
    for (const fault of flags ? [INF, NAN] : []) {
      for (let column = 0; column < columns; column++) {
        if (!((flags?.[row * columns + column] ?? 0) & fault)) continue;
        const [left, right] = edges[column].map(pixels);
        const natural = right - left;
        const width = Math.max(natural, pixels(LEAST_FAULT));
        const centred = left - Math.floor((width - natural) / 2);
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

/** Join neighbouring columns that are too narrow to see. @param {number[][]} edges */
function grouped(edges) {
  /** @type {{start: number, end: number, left: number, right: number}[]} */
  const groups = [];
  edges.forEach(([left, right], column) => {
    const open = groups.at(-1);
    const joins = open && open.right - open.left < LEAST_CELL && left - open.left < LEAST_CELL;
    if (joins) Object.assign(open, { end: column + 1, right });
    else groups.push({ start: column, end: column + 1, left, right });
  });
  return groups;
}

/** @param {number[]} places @param {number} mean */
function furthest(places, mean) {
  return places.reduce((kept, place) =>
    Number.isNaN(kept) || Math.abs(place - mean) > Math.abs(kept - mean) ? place : kept,
  );
}
