// The line chart of every view.

import { HELP, nearest, sensitiveArea, zoomOf } from "./curve/cursor.js";
import { drawing } from "./curve/drawing.js";
import { legend, logNote, readings } from "./curve/readout.js";
import { xScale, yScale } from "./curve/scales.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import * as state from "./state.js";
import { recoveries } from "./timeline.js";

/** @typedef {(format.Float | null)[]} Floats NaN and Inf are marked. They, and null, break a line. */

/**
 * @typedef {object} Line
 * @property {string} name
 * @property {string} color
 * @property {number[]} [dash] The lengths of its dashes and gaps, in pixels.
 * @property {string} [run] Whose recoveries to mark. By default, those of the run in focus.
 * @property {number[]} x
 * @property {Floats} y
 * @property {Floats} [low] With `high`, a band.
 * @property {Floats} [high]
 * @property {Floats} [raw] The values before `y` was smoothed. They are drawn faintly behind it.
 * @property {number[]} [first] With `last`, the steps that each point stands for.
 * @property {number[]} [last]
 * @property {number} [notPositive] How many values within the zoom are <= 0, drawn or not.
 * @property {string} [note] What the readout says of its values, such as that they are means.
 * @property {string} [marker] A class that changes the shape of its dots.
 * @property {string} [problem] Why it has no values.
 */

/** @typedef {{step: number, label: string, severity: string}} Mark */

/**
 * @template {Mark} M
 * @typedef {object} Options
 * @property {boolean} [log]
 * @property {string} [unit] For the readout.
 * @property {M[]} [marks] The chart adds the recoveries by itself.
 * @property {(mark: M) => void} [onPickMark]
 * @property {number} [height]
 * @property {boolean} [legend] By default, if there are several lines.
 * @property {import("./curve/cursor.js").Axis} [axis]
 */

const [PX_TO_X_TICK, PX_TO_Y_TICK] = [64, 30];
const LEAST_LABEL_LETTERS = 4;
const SNAP_PX = 2;
const SAMPLE_GAP_PX = 5; // closer dots would merge into a thick line

export function curveChart() {
  /** @type {import("./curve/cursor.js").Frame} */
  let frame = { axis: "step", range: [0, 1], xs: [], runs: [], pointAt };
  /** @type {Line[]} */
  let shown = [];
  /** @type {(Mark & {x: number})[]} */
  let actions = [];
  /** @type {string | undefined} */
  let unit;
  let up = yScale([], false, 1);
  const [picture, pins] = [h("div", { class: "curve-picture" }), h("div")];
  const notes = h("div", { class: "curve-notes" });
  const hair = h("div", { class: "curve-hair", hidden: true });
  const readout = h("div", { class: "curve-readout", hidden: true });
  const { area, restoreCursor } = sensitiveArea(() => frame, showCursor);
  area.setAttribute("aria-label", `Line chart. ${HELP}`);
  area.append(picture, pins, hair, readout);
  const plot = h("div", { class: "curve-plot" }, area);
  const element = h("div", { class: "curve" }, plot, notes);

  /** @param {number} x */
  const shareOf = (x) => (x - frame.range[0]) / (frame.range[1] - frame.range[0]);
  /** @param {number} x */
  const isWithin = (x) => shareOf(x) >= 0 && shareOf(x) <= 1;

  /**
   * Where points are dense, the pointer's height picks among them, so that a spike can be read.
   * @param {number} x @param {number} height A fraction of the chart.
   */
  function pointAt(x, height) {
    const reach = (SNAP_PX * (frame.range[1] - frame.range[0])) / area.clientWidth;
    let best = { x: frame.xs[nearest(frame.xs, x)] ?? null, distance: Infinity };
    for (const line of shown) {
      for (const [index, at] of line.x.entries()) {
        if (Math.abs(at - x) > reach || !isWithin(at)) continue;
        const distance = Math.abs(up.fraction(Number((line.raw ?? line.y)[index] ?? NaN)) - height);
        if (distance < best.distance) best = { x: at, distance };
      }
    }
    return best.x;
  }

  /** @param {number | null} x */
  function showCursor(x) {
    hair.hidden = readout.hidden = x === null || !isWithin(x) || !frame.xs.length;
    if (x === null || hair.hidden) return;
    hair.style.left = `${100 * shareOf(x)}%`;
    readout.classList.toggle("left", shareOf(x) > 0.5);
    const here = actions.filter((action) => action.x === x);
    fill(
      readout,
      readings(shown, x, frame.axis, unit),
      here.map(({ label }) => h("div", { class: "faint" }, label)),
    );
  }

  return {
    element,
    /** @template {Mark} M @param {Line[]} lines @param {Options<M>} [options] */
    async draw(lines, options = {}) {
      const { marks = [], onPickMark, height = 220, axis = "step", log = false } = options;
      const range = rangeOf(lines, marks, axis);
      const runs = [...new Set(lines.map((line) => line.run ?? state.run()))];
      unit = options.unit;
      shown = lines.map((line) => clipped(line, range));
      frame = { axis, range, xs: [], runs, pointAt };
      const xs = shown.flatMap((line) => line.x).filter(isWithin);
      frame.xs = [...new Set(xs)].sort((a, b) => a - b);
      plot.style.height = `${height}px`;
      const values = shown.flatMap(({ y, raw = [], low = [], high = [] }) => [y, raw, low, high]);
      const finite = values
        .flat()
        .filter((y) => typeof y === "number")
        .filter(Number.isFinite);
      up = yScale(finite, log, Math.min(Math.ceil(height / PX_TO_Y_TICK), 8));
      const most = Math.min(Math.max(Math.floor(element.clientWidth / PX_TO_X_TICK), 5), 12);
      const letters = Math.max(LEAST_LABEL_LETTERS, ...up.ticks.map(({ text }) => text.length));
      area.style.left = `${letters + 2}ch`;
      const perPixel = (range[1] - range[0]) / area.clientWidth;
      const sampleGap = Math.max(SAMPLE_GAP_PX * perPixel, axis === "step" ? 2 : 0);
      fill(picture, drawing(shown, xScale(range, axis, most), up, sampleGap));

      actions = recoveries(runs)
        .map((mark) => ({ ...mark, x: mark[axis] ?? NaN }))
        .filter(({ x }) => isWithin(x));
      // Thousands of skipped batches need no more than one mark to a pixel.
      const apart = new Map(actions.map((mark) => [Math.round(1000 * shareOf(mark.x)), mark]));
      const pinned = marks.filter((mark) => isWithin(mark.step));
      fill(
        pins,
        [...apart.values()].map((mark) => pin(mark, shareOf(mark.x))),
        pinned.map((mark) => pin(mark, shareOf(mark.step), onPickMark)),
        !shown.some((line) => line.x.length) && h("p", { class: "curve-empty" }, "No values here"),
      );
      const hasPositive = finite.some((value) => value > 0);
      fill(
        notes,
        legend(lines, options.legend ?? lines.length > 1),
        log && logNote(shown, hasPositive),
      );
      restoreCursor();
    },
  };
}

/** @param {Line[]} lines @param {Mark[]} marks @param {import("./curve/cursor.js").Axis} along @returns {[number, number]} */
function rangeOf(lines, marks, along) {
  const xs = [...lines.flatMap((line) => line.x), ...marks.map((mark) => mark.step)];
  const [from, to] = zoomOf(along);
  const low = from ?? xs.reduce((a, b) => Math.min(a, b), xs[0] ?? 0);
  const high = to ?? xs.reduce((a, b) => Math.max(a, b), low);
  return low < high ? [low, high] : [high === 0 ? 0 : high - 1, high + 1];
}

/** Drop points outside the zoom, except one on each side, so that y fits it. @param {Line} line @param {number[]} range @returns {Line} */
function clipped(line, [low, high]) {
  const { x } = line;
  const first = x.findIndex((_, at) => (x[at + 1] ?? x[at]) > low || x[at] >= low);
  const last = x.findLastIndex((_, at) => (x[at - 1] ?? x[at]) < high || x[at] <= high);
  const cuts = /** @type {const} */ (["x", "y", "raw", "low", "high", "first", "last"]).map(
    (key) => [key, line[key]?.slice(Math.max(first, 0), first < 0 ? 0 : last + 1)],
  );
  return { ...line, ...Object.fromEntries(cuts) };
}

/** @template {Mark} M @param {M} mark @param {number} fraction @param {(mark: M) => void} [onPick] */
function pin(mark, fraction, onPick) {
  const title = `${mark.label}, step ${format.count(mark.step)}`;
  const named = { title, "aria-label": title, "data-key": title };
  const head = onPick
    ? h("button", { type: "button", onclick: () => onPick(mark), ...named })
    : h("span", { role: "img", ...named });
  return h("div", { class: `curve-mark ${mark.severity}`, style: `left:${100 * fraction}%` }, head);
}
