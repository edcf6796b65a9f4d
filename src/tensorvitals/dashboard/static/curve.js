// The line chart of every view.

import { HELP, nearest, sensitiveArea, zoomOf } from "./curve/cursor.js";
import { drawing } from "./curve/drawing.js";
import { timeUnit, xScale, yScale } from "./curve/scales.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";

/** @typedef {(format.Float | null)[]} Floats NaN and Inf are marked. They, and null, break a line. */

/**
 * @typedef {object} Line
 * @property {string} name
 * @property {string} color
 * @property {number[]} x
 * @property {Floats} y
 * @property {Floats} [low] With `high`, a band.
 * @property {Floats} [high]
 * @property {boolean} [isFaint] It lies behind the line of the same name.
 * @property {string} [marker] A class that changes the shape of its dots.
 * @property {string} [problem] Why it has no values.
 */

/** @typedef {{step: number, label: string, severity: string}} Mark */

/**
 * @template {Mark} M
 * @typedef {object} Options
 * @property {boolean} [log]
 * @property {M[]} [marks]
 * @property {(mark: M) => void} [onPickMark]
 * @property {number} [height]
 * @property {boolean} [legend] By default, if there are several lines.
 * @property {import("./curve/cursor.js").Axis} [axis]
 */

const [PX_TO_X_TICK, PX_TO_Y_TICK] = [64, 30];
const LEAST_LABEL_LETTERS = 4;

export function curveChart() {
  /** @type {import("./curve/cursor.js").Frame} */
  let frame = { axis: "step", range: [0, 1], xs: [] };
  /** @type {Line[]} */
  let shown = [];
  const [picture, pins] = [h("div", { class: "curve-picture" }), h("div")];
  const notes = h("div", { class: "curve-notes" });
  const hair = h("div", { class: "curve-hair", hidden: true });
  const readout = h("div", { class: "curve-readout", hidden: true });
  const area = sensitiveArea(() => frame, showCursor);
  area.setAttribute("aria-label", `Line chart. ${HELP}`);
  area.append(picture, pins, hair, readout);
  const plot = h("div", { class: "curve-plot" }, area);
  const element = h("div", { class: "curve" }, plot, notes);

  /** @param {number} x */
  const shareOf = (x) => (x - frame.range[0]) / (frame.range[1] - frame.range[0]);
  /** @param {number} x */
  const isWithin = (x) => shareOf(x) >= 0 && shareOf(x) <= 1;

  /** @param {number | null} x */
  function showCursor(x) {
    hair.hidden = readout.hidden = x === null || !isWithin(x) || !frame.xs.length;
    if (x === null || hair.hidden) return;
    hair.style.left = `${100 * shareOf(x)}%`;
    readout.classList.toggle("left", shareOf(x) > 0.5);
    fill(readout, readings(shown, x, frame.axis));
  }

  return {
    element,
    /** @template {Mark} M @param {Line[]} lines @param {Options<M>} [options] */
    async draw(lines, options = {}) {
      const { marks = [], onPickMark, height = 220, axis: along = "step" } = options;
      const range = rangeOf(lines, marks, along);
      shown = lines.map((line) => clipped(line, range));
      frame = { axis: along, range, xs: [] };
      const xs = shown.flatMap((line) => line.x).filter(isWithin);
      frame.xs = [...new Set(xs)].sort((a, b) => a - b);
      plot.style.height = `${height}px`;
      const values = shown.flatMap((line) => [line.y, line.low ?? [], line.high ?? []].flat());
      const finite = values.filter((y) => typeof y === "number").filter(Number.isFinite);
      const up = yScale(
        finite,
        Boolean(options.log),
        Math.min(Math.ceil(height / PX_TO_Y_TICK), 8),
      );
      const most = Math.min(Math.max(Math.floor(element.clientWidth / PX_TO_X_TICK), 5), 12);
      const letters = Math.max(LEAST_LABEL_LETTERS, ...up.ticks.map(({ text }) => text.length));
      area.style.left = `${letters + 2}ch`;
      fill(picture, drawing(shown, xScale(range, along, most), up));

      const pinned = marks.filter((mark) => isWithin(mark.step));
      fill(
        pins,
        pinned.map((mark) => pin(mark, shareOf(mark.step), onPickMark)),
        !shown.some((line) => line.x.length) && h("p", { class: "curve-empty" }, "No values here"),
      );
      fill(notes, notesOf(lines, options.legend));
      hair.hidden = readout.hidden = true;
    },
  };
}

/** @param {Line[]} lines @param {Mark[]} marks @param {import("./curve/cursor.js").Axis} along @returns {[number, number]} */
function rangeOf(lines, marks, along) {
  const xs = [...lines.flatMap((line) => line.x), ...marks.map((mark) => mark.step)];
  const [from, to] = zoomOf(along);
  const low = from ?? xs.reduce((a, b) => Math.min(a, b), xs[0] ?? 0);
  const high = to ?? xs.reduce((a, b) => Math.max(a, b), low);
  return low < high ? [low, high] : [high - 1, high + 1];
}

/** Drop points outside the zoom, except one on each side, so that y fits it. @param {Line} line @param {number[]} range */
function clipped(line, [low, high]) {
  const { x } = line;
  const first = x.findIndex((_, at) => (x[at + 1] ?? x[at]) > low || x[at] >= low);
  const last = x.findLastIndex((_, at) => (x[at - 1] ?? x[at]) < high || x[at] <= high);
  /** @template T @param {T[]} values */
  const cut = (values) => (first < 0 ? [] : values.slice(first, last + 1));
  const ends = line.low && line.high && { low: cut(line.low), high: cut(line.high) };
  return { ...line, x: cut(x), y: cut(line.y), ...ends };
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

/** Each line's value nearest to `x`. @param {Line[]} lines @param {number} x @param {import("./curve/cursor.js").Axis} along */
function readings(lines, x, along) {
  const [unit, suffix] = timeUnit(x);
  /** @param {number} at */
  const place = (at) =>
    along === "step" ? `step ${format.count(at)}` : format.number(at / unit) + suffix;
  const main = lines.filter((line) => !line.isFaint && line.x.length);
  const rows = main.map((line) => {
    const at = line.x[nearest(line.x, x)];
    const values = line.y.filter((y, index) => line.x[index] === at && y !== null);
    return h(
      "div",
      {},
      dot(line),
      h(
        "b",
        {},
        values
          .slice(0, 3)
          .map((y) => format.number(y))
          .join(", "),
      ),
      at !== x && along === "step" && h("span", {}, `at ${format.count(at)}`),
      main.length > 1 && h("span", { class: "name" }, line.name),
    );
  });
  return [h("div", { class: "faint" }, place(x)), ...rows];
}

/** @param {Line[]} lines @param {boolean | undefined} legend */
function notesOf(lines, legend) {
  const main = lines.filter((line) => !line.isFaint);
  return main.map((line) => {
    if (line.problem) return h("span", { class: "problem" }, `${line.name}: ${line.problem}`);
    return (legend ?? main.length > 1) && h("span", {}, dot(line), line.name);
  });
}

/** @param {Line} line */
function dot(line) {
  return h("i", { class: "dot", style: `background:${line.color}` });
}
