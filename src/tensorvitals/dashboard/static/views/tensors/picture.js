// A plane of a tensor as a heat map, and the values around the chosen one as a table.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { INF, NAN } from "../../heatmap.js";
import { goTo, indexAt, isInside, placeOf, reveal, zoomed } from "./slice.js";

/** @typedef {import("./slice.js").Slice} Slice */
/**
 * @typedef {object} Plane
 * @property {number[]} window Top, bottom, left and right.
 * @property {number[]} block How many rows and columns one cell stands for.
 * @property {format.Float[][]} cells
 * @property {number[]} corner Where the table begins.
 * @property {string[][]} table
 */

const [HEIGHT, TALLEST_ROW] = [256, 32];

/** @param {Plane} plane @param {Slice} slice @param {string} title @returns {import("../../heatmap.js").Options} */
export function mapOptions({ window, block: [height, width], cells }, slice, title) {
  const [top, bottom, left, right] = window;
  const values = cells.flat().map(Number);
  const finite = values.filter(Number.isFinite);
  const first = cells[0].map((_, column) => left + column * width);
  const isShrunk = height * width > 1;
  const [row, column] = placeOf(slice, slice.at);
  const cursor = {
    row: Math.floor((row - top) / height),
    column: Math.floor((column - left) / width),
  };
  return {
    title,
    rows: cells.length,
    columns: first.length,
    values: values.map((value) => (Number.isFinite(value) ? value : Number.NaN)),
    flags: values.map((value) => (Number.isNaN(value) ? NAN : Number.isFinite(value) ? 0 : INF)),
    scale:
      finite.some((value) => value < 0) && finite.some((value) => value > 0)
        ? "diverging"
        : "linear",
    label: (at) => (slice.rows === null ? "" : format.count(top + at * height)),
    labelWidth: 58,
    rowHeight: Math.min(Math.floor(HEIGHT / cells.length), TALLEST_ROW),
    first,
    last: first.map((start) => Math.min(start + width, right) - 1),
    axis: slice.columns === null ? "" : `axis ${slice.columns}`,
    marks: isInside([row, column], window)
      ? [{ ...cursor, text: "The table is centred here." }]
      : [],
    describe(row, column) {
      const starts = indexAt(slice, top + row * height, first[column]);
      const stops = indexAt(
        slice,
        Math.min(top + (row + 1) * height, bottom),
        Math.min(first[column] + width, right),
      );
      const index = starts.map((start, axis) =>
        stops[axis] > start + 1 ? `${start}:${stops[axis]}` : start,
      );
      const value = format.number(cells[row][column], 7);
      return `[${index.join(", ")}]  ${value}${isShrunk ? "\nThe most extreme there. Click to zoom in." : ""}`;
    },
    onPick(row, column) {
      const at = indexAt(slice, top + row * height, first[column]);
      goTo(at, isShrunk ? zoomed(slice, at, window, 1) : undefined);
    },
    onZoom(from, to) {
      if (from === null || to === null) return goTo(slice.at, null);
      // The table follows the picture.
      const at = indexAt(slice, row, Math.min(Math.max(column, from), to));
      goTo(at, [top, bottom, from, to + 1]);
    },
  };
}

/** @param {Plane} plane @param {Slice} slice */
export function valueTable({ corner: [top, left], table }, slice) {
  const chosen = placeOf(slice, slice.at).join();
  /** @param {string} text @param {number} row @param {number} column */
  function cell(text, row, column) {
    const fault = /NaN|Inf/.exec(text)?.[0].toLowerCase();
    const onclick = () => reveal(slice, indexAt(slice, row, column));
    return h(
      "td",
      { class: fault, "aria-current": `${row},${column}` === chosen && "true", onclick },
      text,
    );
  }
  const heads = table[0].map((_, at) =>
    h("th", { scope: "col" }, slice.columns !== null && left + at),
  );
  const lines = table.map((line, row) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, slice.rows !== null && top + row),
      line.map((text, column) => cell(text, top + row, left + column)),
    ),
  );
  return h("table", { class: "values mono", "aria-label": "Values" }, [
    h("thead", {}, h("tr", {}, h("th"), heads)),
    h("tbody", {}, lines),
  ]);
}
