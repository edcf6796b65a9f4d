// A heat map on a canvas. It is as tall as its rows, and scrolls past the CSS `max-height` of its
// element, `.heatmap`.

import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { layOut } from "./heatmap/columns.js";
import { INF, NAN, paint, rowsInView } from "./heatmap/paint.js";
import { colorScale, legend } from "./heatmap/scale.js";
import { recoveries, withinRuns } from "./timeline.js";

export { INF, NAN };

/** @typedef {{row: number, column: number}} Cell */
/** @typedef {{column?: number, step?: number | null}} Place One of the two. */
/**
 * @typedef {object} Options
 * @property {string} title What the colour stands for. It is in the legend, and names the map.
 * @property {number} rows
 * @property {number} columns Without `span`, they are drawn equally wide.
 * @property {ArrayLike<number>} values Row after row. A missing cell is NaN, and stays blank.
 * @property {ArrayLike<number>} [flags] For each cell 0, or `NAN`, `INF` or both, which hide its value.
 * @property {import("./heatmap/scale.js").Kind} [scale] "linear" by default. "log" takes the size.
 * @property {[number, number]} [domain] The values at the scale's ends; by default the extremes.
 * @property {(row: number) => import("./dom.js").Child} [label] By default the row's number.
 * @property {number} [labelWidth] In pixels.
 * @property {number} [rowHeight] In pixels. Under 13, only some rows are labelled.
 * @property {ArrayLike<number>} [first] Each column's first step; by default its index.
 * @property {ArrayLike<number>} [last] Each column's last step; by default its first.
 * @property {[number, number]} [span] The axis's first and last step. Each column then lies at its
 *   own steps, and those between the columns stay blank.
 * @property {string} [axis] What the columns count. By default steps, and recoveries are marked.
 * @property {string[]} [runs] Whose steps they are; by default those of the run in focus.
 * @property {string} [note] For the start of the legend.
 * @property {(Place & {row: number, text: string})[]} [marks] Rings. The text is added to the tooltip.
 * @property {Place & {row?: number}} [selected] A row to outline, and a place to rule.
 * @property {(row: number, column: number) => string} [describe] The tooltip. It may have lines.
 * @property {(row: number, column: number) => void} [onPick] A click, or Enter.
 * @property {(row: number) => void} [onFold] Space.
 * @property {(row: number) => void} [onScroll] Given the row at the top, with a fraction.
 * @property {(from: number | null, to: number | null) => void} [onZoom] A drag, + or -, in steps,
 *   both included. A double click or 0 gives nulls, for everything.
 */

const ROW_HEIGHT = 16;
const LABEL_HEIGHT = 13;
const LEAST_DRAG = 5;
const DOUBLE_CLICK_MS = 300;
const MOST_RECOVERIES = 3; // in a tooltip

// A double click may be slower than `DOUBLE_CLICK_MS`. Its first click has then opened something, and
// its second may land on that, so it is heard on the window.
/** @type {(() => void) | null} */
let undoClick = null;
addEventListener("mousedown", ({ detail }) => {
  if (detail < 2) undoClick = null;
});
addEventListener("dblclick", () => undoClick?.());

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
  let layout = layOut(options, 1);
  let cursor = { row: 0, column: 0 };
  /** @type {PointerEvent | null} The pointer's last move, while it is what places the cursor. */
  let pointer = null;
  let pendingPick = 0;
  /** @type {number | null} */
  let dragStart = null;
  /** @type {{centre: number, span: number} | null} A zoom by key that has not been drawn yet. */
  let pendingZoom = null;

  const rowHeight = () => options.rowHeight ?? ROW_HEIGHT;
  const isOverSteps = () => options.axis === undefined;
  /** @param {number} start @param {number} end */
  const across = (start, end) =>
    `left:${layout.edges[start][0]}px;width:${layout.edges[end][1] - layout.edges[start][0]}px`;
  const rowStyle = (/** @type {number} */ row) => `top:${row * rowHeight()}px`;

  /** @param {Place} place */
  function xOf({ column, step }) {
    const edges = layout.edges[column ?? -1];
    return edges ? (edges[0] + edges[1]) / 2 : layout.xOf(step);
  }

  /** @param {Place} place */
  function columnOf(place) {
    const x = xOf(place);
    return x === undefined ? undefined : layout.nearest(x);
  }

  function shownRecoveries() {
    const all = isOverSteps() && options.columns ? recoveries(options.runs) : [];
    return all.filter((one) => xOf(one) !== undefined);
  }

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
    layout = layOut(options, width);
    paint(canvas, options, scale, frame, layout.edges);
    const every = Math.ceil(LABEL_HEIGHT / rowHeight());
    const labelled = rowsInView(options, frame).filter((row) => row % every === 0);
    fill(
      labels,
      labelled.map((row) => h("div", { style: rowStyle(row) }, options.label?.(row) ?? row)),
    );
    ticks.style.cssText = `margin-left:${labels.offsetWidth}px;width:${width}px`;
    renderMarks();
  }

  /** Draw what lies over the cells, and the axis. */
  function renderMarks() {
    /** @param {string} kind @param {Place & {row?: number}} place @param {string} [title] */
    function mark(kind, { row, ...place }, title) {
      const x = xOf(place);
      const style = `left:${x}px;${row === undefined ? "" : rowStyle(row)}`;
      return x !== undefined && h("i", { class: kind, style, title });
    }
    const { row, ...place } = options.selected ?? {};
    // Thousands of skipped batches need no more than one mark to a pixel.
    const apart = [...new Map(shownRecoveries().map((r) => [Math.round(xOf(r) ?? 0), r])).values()];
    fill(
      overlay,
      row !== undefined && h("i", { class: "chosen", style: rowStyle(row) }),
      mark("rule", place),
      apart.map((one) => mark("recovery", one)),
      (options.marks ?? []).map((one) => mark("mark", one)),
    );
    fill(
      ticks,
      h("b", {}, options.axis ?? "step"),
      layout.ticks().map(({ step, x }) => h("span", { style: `left:${x}px` }, format.count(step))),
      apart.map((one) => mark("recovery", one, recoveryText(one))),
    );
  }

  /** @param {Cell} cell */
  function description({ row, column }) {
    const at = row * options.columns + column;
    const flag = options.flags?.[at] ?? 0;
    const value = Number.isNaN(options.values[at]) ? null : options.values[at];
    const plain = flag ? (flag & NAN ? "NaN" : "Inf") : format.number(value);
    const isHere = (/** @type {Place} */ place) => columnOf(place) === column;
    const marks = (options.marks ?? []).filter((one) => one.row === row && isHere(one));
    const actions = shownRecoveries().filter(isHere).slice(0, MOST_RECOVERIES);
    const text = options.describe?.(row, column) ?? `[${row}, ${layout.first[column]}] ${plain}`;
    return [text, ...marks.map((mark) => mark.text), ...actions.map(recoveryText)].join("\n");
  }

  /** @param {Cell} cell */
  function point({ row, column }) {
    if (!options.rows || !options.columns) return;
    cursor = { row: within(row, options.rows), column: within(column, options.columns) };
    cursorBox.style.cssText = `${rowStyle(cursor.row)};${across(cursor.column, cursor.column)}`;
    tip.textContent = description(cursor);
    cursorBox.hidden = tip.hidden = false;
    const box = cursorBox.getBoundingClientRect();
    const x = Math.min(box.left + 12, innerWidth - tip.offsetWidth - 20);
    const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
    tip.style.cssText = `left:${x}px;top:${fitsBelow ? box.bottom + 8 : box.top - tip.offsetHeight - 8}px`;
  }

  function unpoint() {
    pointer = null;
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
    return layout.nearest(clientX - cells.getBoundingClientRect().left);
  }

  /** The columns that a drag spans, if this is one. @param {PointerEvent} event */
  function dragged({ clientX }) {
    if (dragStart === null || !options.onZoom || Math.abs(clientX - dragStart) < LEAST_DRAG) return;
    return [Math.min(clientX, dragStart), Math.max(clientX, dragStart)].map(columnAt);
  }

  /** @param {number} factor */
  function zoom(factor) {
    const span = pendingZoom?.span ?? layout.to - layout.from + 1;
    const half = Math.max(Math.round((span * factor) / 2), 2);
    const centre = pendingZoom?.centre ?? layout.first[cursor.column];
    const [from, to] = isOverSteps()
      ? withinRuns(centre - half, centre + half, options.runs)
      : [Math.max(centre - half, 0), centre + half];
    pendingZoom = from === null ? null : { centre, span: 2 * half + 1 };
    options.onZoom?.(from, to);
  }

  function resetZoom(onZoom = options.onZoom) {
    clearTimeout(pendingPick);
    pendingZoom = null;
    onZoom?.(null, null);
  }

  /** Where a double click resets the zoom, a click waits to see whether it is one. @param {Cell} cell */
  function pick({ row, column }) {
    const { onPick, onZoom } = options;
    if (!onZoom) return onPick?.(row, column);
    const address = location.hash;
    undoClick ??= () => {
      if (location.hash !== address) location.replace(address);
      resetZoom(onZoom);
    };
    pendingPick = setTimeout(() => {
      if (location.hash === address) onPick?.(row, column);
    }, DOUBLE_CLICK_MS);
  }

  /** Put a row at the top. @param {number} row */
  function scrollTo(row) {
    scroller.scrollTop = row * rowHeight();
    render();
  }

  /** Scroll a row into view. @param {number} row */
  function reveal(row) {
    const [top, room] = [row * rowHeight(), scroller.clientHeight - rowHeight()];
    if (top >= scroller.scrollTop && top <= scroller.scrollTop + room) return;
    scrollTo((top - room / 2) / rowHeight());
  }

  const topRow = () => Math.round((100 * scroller.scrollTop) / rowHeight()) / 100;

  scroller.addEventListener("scrollend", () => options.onScroll?.(topRow()));
  cells.addEventListener("pointerdown", (event) => {
    clearTimeout(pendingPick);
    if (event.button !== 0 || !options.rows) return;
    dragStart = event.clientX;
    cells.setPointerCapture(event.pointerId);
  });
  cells.addEventListener("pointermove", (event) => {
    const span = dragged(event);
    band.hidden = !span;
    if (span) band.style.cssText = across(span[0], span[1]);
    pointer = event;
    point(cellAt(event));
  });
  cells.addEventListener("pointerup", (event) => {
    const span = dragged(event);
    if (span) options.onZoom?.(layout.first[span[0]], layout.last[span[1]]);
    else if (dragStart !== null) pick(cellAt(event));
    unpoint();
  });
  cells.addEventListener("lostpointercapture", () => {
    dragStart = null;
    band.hidden = true;
  });
  cells.addEventListener("pointerleave", unpoint);
  cells.addEventListener("blur", unpoint);
  cells.addEventListener("keydown", (event) => {
    const { row, column } = cursor;
    const stride = event.shiftKey ? 10 : 1;
    const page = Math.floor(scroller.clientHeight / rowHeight());
    /** @param {number} down @param {number} right */
    const move = (down, right) => () => {
      pointer = null;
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
      0: resetZoom,
    };
    const action = actions[event.key];
    if (!action || !options.rows || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
  new ResizeObserver(() => requestAnimationFrame(render)).observe(scroller);

  /** @param {Options} next */
  function draw(next) {
    const [before, step] = [options.selected, layout.first[cursor.column]];
    const { row, ...place } = next.selected ?? {};
    options = next;
    pendingZoom = null;
    layout = layOut(next, cells.clientWidth || 1);
    // The cursor goes to a new selection. Otherwise it stays at its step, as columns come and go.
    const hasMoved = place.column !== before?.column || place.step !== before?.step;
    const column = (hasMoved ? columnOf(place) : undefined) ?? columnOf({ step }) ?? cursor.column;
    if (row !== before?.row) cursor.row = row ?? cursor.row;
    cursor = { row: within(cursor.row, next.rows), column: within(column, next.columns) };
    scale = colorScale(next.scale ?? "linear", next.values, next.domain);
    element.style.setProperty("--labels", `${next.labelWidth ?? (next.label ? 220 : 44)}px`);
    element.style.setProperty("--row", `${rowHeight()}px`);
    sheet.style.height = `${next.rows * rowHeight()}px`;
    const keys = ["Arrows move", next.onPick && "Enter opens", next.onZoom && "+ and - zoom"];
    cells.setAttribute("aria-label", `${next.title}. ${keys.filter(Boolean).join(", ")}.`);
    fill(
      key,
      next.note && h("span", { class: "note" }, next.note),
      legend(scale, next.title, Boolean(next.flags)),
      shownRecoveries().length > 0 && h("span", {}, h("i", { class: "recovery" }), "recovery"),
    );
    render();
    if (!tip.hidden) point(pointer ? cellAt(pointer) : cursor);
  }

  return { element, draw, reveal, scrollTo, topRow };
}

/** @param {import("./timeline.js").Recovery} recovery */
function recoveryText({ label, step }) {
  return `${label}, step ${format.count(step)}`;
}

/** @param {number} index @param {number} length */
function within(index, length) {
  return Math.max(Math.min(index, length - 1), 0);
}
