// A heat map on a canvas. It is as tall as its rows, and scrolls past the CSS `max-height` of its
// element, `.heatmap`.

import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { INF, NAN, paint, rowsInView } from "./heatmap/paint.js";
import { colorScale, legend } from "./heatmap/scale.js";

export { INF, NAN };

/** @typedef {{row: number, column: number}} Cell */
/**
 * @typedef {object} Options
 * @property {string} title What the colour stands for. It is in the legend, and names the map.
 * @property {number} rows
 * @property {number} columns They are drawn equally wide.
 * @property {ArrayLike<number>} values Row after row. A missing cell is NaN, and stays blank.
 * @property {ArrayLike<number>} [flags] For each cell 0, or `NAN`, `INF` or both, which hide its value.
 * @property {import("./heatmap/scale.js").Kind} [scale] "linear" by default. "log" takes the size.
 * @property {[number, number]} [domain] The values at the scale's ends; by default the extremes.
 * @property {(row: number) => import("./dom.js").Child} [label] By default the row's number.
 * @property {number} [labelWidth] In pixels.
 * @property {number} [rowHeight] In pixels. Under 13, only some rows are labelled.
 * @property {ArrayLike<number>} [first] Each column's first step; by default its index.
 * @property {ArrayLike<number>} [last] Each column's last step; by default its first.
 * @property {boolean} [isSampled] The columns are unevenly spaced steps, so any may take a tick.
 * @property {string} [axis] What the columns count: "step" by default.
 * @property {(Cell & {text: string})[]} [marks] Ringed cells. The text is added to the tooltip.
 * @property {Partial<Cell>} [selected] A row to outline, and a column to rule.
 * @property {(row: number, column: number) => string} [describe] The tooltip. It may have lines.
 * @property {(row: number, column: number) => void} [onPick] A click, or Enter.
 * @property {(row: number) => void} [onFold] Space.
 * @property {(from: number | null, to: number | null) => void} [onZoom] A drag, + or -, in steps,
 *   both included. A double click or 0 gives nulls, for everything.
 */

const ROW_HEIGHT = 16;
const LABEL_HEIGHT = 13;
const TICK_SPACING = 90;
const LEAST_DRAG = 5;

export function heatMap() {
  const canvas = h("canvas");
  const labels = h("div", { class: "labels" });
  const overlay = h("div");
  const cursorBox = h("i", { class: "cursor", hidden: true });
  const band = h("i", { class: "band", hidden: true });
  const cells = h(
    "div",
    { class: "cells", tabindex: 0, role: "application", "aria-roledescription": "heat map" },
    [canvas, overlay, cursorBox, band],
  );
  const sheet = h("div", { class: "sheet" }, labels, cells);
  const scroller = h("div", { class: "scroller", tabindex: -1, onscroll: render }, sheet);
  const ticks = h("div", { class: "ticks", "aria-hidden": "true" });
  const key = h("div", { class: "legend" });
  const tip = h("div", { class: "tip", hidden: true });
  const readout = h("div", { class: "readout", "aria-live": "polite" });
  const element = h("div", { class: "heatmap" }, scroller, ticks, key, tip, readout);

  /** @type {Options} */
  let options = { title: "", rows: 0, columns: 0, values: [] };
  let scale = colorScale("linear", []);
  let cursor = { row: 0, column: 0 };
  /** @type {number | null} */
  let dragStart = null;
  /** @type {{centre: number, span: number} | null} A zoom by key that has not been drawn yet. */
  let pendingZoom = null;

  const rowHeight = () => options.rowHeight ?? ROW_HEIGHT;
  const first = (/** @type {number} */ column) => options.first?.[column] ?? column;
  const last = (/** @type {number} */ column) => options.last?.[column] ?? first(column);
  const across = (/** @type {number} */ columns) => `${(100 * columns) / options.columns}%`;
  const rowStyle = (/** @type {number} */ row) => `top:${row * rowHeight()}px`;

  function render() {
    const [top, width, height] = [scroller.scrollTop, cells.clientWidth, scroller.clientHeight];
    if (!width) return;
    const frame = {
      top,
      width,
      height: Math.min(height, sheet.clientHeight),
      rowHeight: rowHeight(),
    };
    canvas.style.cssText = `top:${top}px;height:${frame.height}px`;
    paint(canvas, options, scale, frame);
    const every = Math.ceil(LABEL_HEIGHT / rowHeight());
    const labelled = rowsInView(options, frame).filter((row) => row % every === 0);
    fill(
      labels,
      labelled.map((row) => h("div", { style: rowStyle(row) }, options.label?.(row) ?? row)),
    );
    ticks.style.cssText = `margin-left:${labels.offsetWidth}px;width:${width}px`;
    fill(ticks, h("b", {}, options.axis ?? "step"), options.columns > 0 && tickMarks(width));
  }

  /** @param {number} width */
  function tickMarks(width) {
    const rough = ((last(options.columns - 1) - first(0) + 1) * TICK_SPACING) / width;
    const power = 10 ** Math.floor(Math.log10(Math.max(rough, 1)));
    const round = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
    const spacing = options.isSampled ? 1 : round;
    const found = [];
    let free = 0;
    for (let column = 0; column < options.columns; column++) {
      // Columns may skip steps, and then the next one takes the tick.
      const after = column ? last(column - 1) + 1 : first(0);
      const step = Math.max(Math.ceil(after / spacing) * spacing, first(column));
      const x = ((column + 0.5) * width) / options.columns;
      if (step > last(column) || x < free || x > width - 12) continue;
      free = x + TICK_SPACING / 2.5;
      found.push(h("span", { style: `left:${x}px` }, format.count(step)));
    }
    return found;
  }

  /** @param {Cell} cell */
  function description({ row, column }) {
    const at = row * options.columns + column;
    const flag = options.flags?.[at] ?? 0;
    const value = Number.isNaN(options.values[at]) ? null : options.values[at];
    const plain = flag ? (flag & NAN ? "NaN" : "Inf") : format.number(value);
    const marks = (options.marks ?? []).filter((one) => one.row === row && one.column === column);
    const text = options.describe?.(row, column) ?? `[${row}, ${first(column)}] ${plain}`;
    return [text, ...marks.map((mark) => mark.text)].join("\n");
  }

  /** @param {Cell} cell */
  function point({ row, column }) {
    if (!options.rows || !options.columns) return;
    cursor = { row: within(row, options.rows), column: within(column, options.columns) };
    const place = `left:${across(cursor.column)};width:${across(1)}`;
    cursorBox.style.cssText = `${rowStyle(cursor.row)};${place}`;
    tip.textContent = description(cursor);
    cursorBox.hidden = tip.hidden = false;
    const box = cursorBox.getBoundingClientRect();
    const x = Math.min(box.left + 12, innerWidth - tip.offsetWidth - 20);
    const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
    tip.style.cssText = `left:${x}px;top:${fitsBelow ? box.bottom + 8 : box.top - tip.offsetHeight - 8}px`;
  }

  function unpoint() {
    cursorBox.hidden = tip.hidden = true;
  }

  /** A NaN or Inf mark is wider than a narrow column, and all of it is clickable. @param {PointerEvent} event */
  function cellAt({ clientX, clientY }) {
    const box = cells.getBoundingClientRect();
    const row = within(Math.floor((clientY - box.top) / rowHeight()), options.rows);
    const [column, ...near] = [0, -2, 2].map((shift) => columnAt(clientX + shift));
    const fault = [column, ...near].find((one) => options.flags?.[row * options.columns + one]);
    return { row, column: fault ?? column };
  }

  /** @param {number} clientX */
  function columnAt(clientX) {
    const { left, width } = cells.getBoundingClientRect();
    return within(Math.floor(((clientX - left) / width) * options.columns), options.columns);
  }

  /** The columns that a drag spans, if this is one. @param {PointerEvent} event */
  function dragged({ clientX }) {
    if (dragStart === null || !options.onZoom || Math.abs(clientX - dragStart) < LEAST_DRAG) return;
    return [Math.min(clientX, dragStart), Math.max(clientX, dragStart)].map(columnAt);
  }

  /** @param {number} factor */
  function zoom(factor) {
    const span = pendingZoom?.span ?? last(options.columns - 1) - first(0) + 1;
    const half = Math.max(Math.round((span * factor) / 2), 2);
    const centre = pendingZoom?.centre ?? first(cursor.column);
    pendingZoom = { centre, span: 2 * half + 1 };
    cursor.column = Math.floor(options.columns / 2);
    options.onZoom?.(Math.max(centre - half, 0), centre + half);
  }

  /** Scroll a row into view. @param {number} row */
  function reveal(row) {
    const [top, room] = [row * rowHeight(), scroller.clientHeight - rowHeight()];
    if (top >= scroller.scrollTop && top <= scroller.scrollTop + room) return;
    scroller.scrollTop = top - room / 2;
    render();
  }

  cells.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || !options.rows) return;
    dragStart = event.clientX;
    cells.setPointerCapture(event.pointerId);
  });
  cells.addEventListener("pointermove", (event) => {
    const span = dragged(event);
    band.hidden = !span;
    if (span) band.style.cssText = `left:${across(span[0])};width:${across(span[1] - span[0] + 1)}`;
    point(cellAt(event));
  });
  cells.addEventListener("pointerup", (event) => {
    const span = dragged(event);
    const { row, column } = cellAt(event);
    if (span) options.onZoom?.(first(span[0]), last(span[1]));
    else if (dragStart !== null) options.onPick?.(row, column);
    unpoint();
  });
  cells.addEventListener("lostpointercapture", () => {
    dragStart = null;
    band.hidden = true;
  });
  cells.addEventListener("pointerleave", unpoint);
  cells.addEventListener("blur", unpoint);
  cells.addEventListener("dblclick", () => options.onZoom?.(null, null));
  cells.addEventListener("keydown", (event) => {
    const { row, column } = cursor;
    const stride = event.shiftKey ? 10 : 1;
    const page = Math.floor(scroller.clientHeight / rowHeight());
    /** @param {number} down @param {number} right */
    const move = (down, right) => () => {
      reveal(within(row + down, options.rows));
      point({ row: row + down, column: column + right });
      readout.textContent = tip.textContent;
    };
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowUp: move(-stride, 0),
      ArrowDown: move(stride, 0),
      ArrowLeft: move(0, -stride),
      ArrowRight: move(0, stride),
      PageUp: move(-page, 0),
      PageDown: move(page, 0),
      Home: move(0, -options.columns),
      End: move(0, options.columns),
      Enter: () => options.onPick?.(row, column),
      " ": () => options.onFold?.(row),
      "+": () => zoom(0.5),
      "=": () => zoom(0.5),
      "-": () => zoom(2),
      0: () => options.onZoom?.(null, null),
    };
    const action = actions[event.key];
    if (!action || !options.rows || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
  new ResizeObserver(() => requestAnimationFrame(render)).observe(scroller);

  /** @param {Options} next */
  function draw(next) {
    const { row, column } = next.selected ?? {};
    if (row !== options.selected?.row) cursor.row = row ?? cursor.row;
    if (column !== options.selected?.column) cursor.column = column ?? cursor.column;
    options = next;
    pendingZoom = null;
    cursor = { row: within(cursor.row, next.rows), column: within(cursor.column, next.columns) };
    scale = colorScale(next.scale ?? "linear", next.values, next.domain);
    element.style.setProperty("--labels", `${next.labelWidth ?? (next.label ? 220 : 44)}px`);
    element.style.setProperty("--row", `${rowHeight()}px`);
    sheet.style.height = `${next.rows * rowHeight()}px`;
    const keys = ["Arrows move", next.onPick && "Enter opens", next.onZoom && "+ and - zoom"];
    cells.setAttribute("aria-label", `${next.title}. ${keys.filter(Boolean).join(", ")}.`);
    fill(key, legend(scale, next.title, Boolean(next.flags)));
    fill(
      overlay,
      row !== undefined && h("i", { class: "chosen", style: rowStyle(row) }),
      column !== undefined && h("i", { class: "rule", style: `left:${across(column + 0.5)}` }),
      (next.marks ?? []).map(({ row, column }) =>
        h("i", { class: "mark", style: `${rowStyle(row)};left:${across(column + 0.5)}` }),
      ),
    );
    render();
    if (!tip.hidden) point(cursor);
  }

  return { element, draw, reveal };
}

/** @param {number} index @param {number} length */
function within(index, length) {
  return Math.max(Math.min(index, length - 1), 0);
}
