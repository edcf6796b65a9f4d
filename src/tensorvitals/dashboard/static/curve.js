// The line chart of every view. Plotly draws the lines; what has text lies over it as plain elements.

import { HELP, nearest, sensitiveArea, zoomOf } from "./cursor.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { axis, draw, label } from "./plot.js";
import { color } from "./theme.js";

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
 * @property {import("./cursor.js").Axis} [axis]
 */

const MARGIN = { l: 44, r: 14, t: 10, b: 22 };
const FEW_POINTS = 24;

export function curveChart() {
  /** @type {import("./cursor.js").Frame} */
  let frame = { axis: "step", range: [0, 1], xs: [] };
  /** @type {Line[]} */
  let shown = [];
  const [plot, pins, notes] = [h("div"), h("div"), h("div", { class: "curve-notes" })];
  const hair = h("div", { class: "curve-hair", hidden: true });
  const readout = h("div", { class: "curve-readout", hidden: true });
  const area = sensitiveArea(() => frame, showCursor);
  area.setAttribute("aria-label", `Line chart. ${HELP}`);
  area.append(pins, hair, readout);
  const element = h(
    "div",
    { class: "curve" },
    h("div", { class: "curve-plot" }, plot, area),
    notes,
  );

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
      await drawLines(plot, shown, frame, Boolean(options.log));

      // Long labels widen the left margin.
      const left = plot.querySelector(".nsewdrag")?.getAttribute("x") ?? MARGIN.l;
      area.style.inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${left}px`;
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

/**
 * @param {HTMLElement} plot
 * @param {Line[]} lines
 * @param {import("./cursor.js").Frame} frame
 * @param {boolean} log
 */
function drawLines(plot, lines, { axis: along, range }, log) {
  const isLog = log && lines.some((line) => line.y.some((y) => (finite(y) ?? 0) > 0));
  const [unit, suffix] = along === "time" ? timeUnit(range[1]) : [1, ""];
  const scaled = lines.map((line) => ({ ...line, x: line.x.map((x) => x / unit) }));
  const behindFirst = scaled.toSorted((a, b) => Number(b.isFaint ?? 0) - Number(a.isFaint ?? 0));
  const traces = [
    ...scaled.flatMap(band),
    ...behindFirst.map((line) => trace(line, isLog)),
    ...faults(scaled),
  ];
  const span = range[1] - range[0];
  return draw(plot, traces, {
    height: plot.clientHeight || Number.parseFloat(plot.style.height),
    margin: MARGIN,
    hovermode: false,
    dragmode: false,
    xaxis: axis({
      type: "linear",
      range: range.map((end) => end / unit),
      automargin: false,
      showgrid: false,
      showline: true,
      nticks: 6,
      tickangle: 0,
      ticksuffix: suffix,
      exponentformat: span < range[1] / 100 ? "none" : "SI",
      separatethousands: true,
      ...(along === "step" && span < 6 && { dtick: 1 }),
    }),
    yaxis: axis({ type: isLog ? "log" : "linear", nticks: 6, minorloglabels: "complete" }),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false },
  });
}

/** @param {Line} line @param {boolean} isLog */
function trace(line, isLog) {
  const y = line.y.map(finite).map((value) => (isLog && (value ?? 0) <= 0 ? null : value));
  // A value with no neighbour would make no line.
  const isDot = y.map(
    (_, at) => y.length <= FEW_POINTS || (y[at - 1] ?? y[at + 1] ?? null) === null,
  );
  const hasDots = isDot.some((dot, at) => dot && y[at] !== null);
  return {
    name: label(line.name),
    x: line.x,
    y,
    mode: hasDots ? "lines+markers" : "lines",
    line: { color: line.color, width: line.isFaint ? 1 : 1.4, simplify: false },
    marker: { size: hasDots && isDot.map((dot) => (dot ? 5 : 0)), opacity: 1, line: { width: 0 } },
    opacity: line.isFaint ? 0.25 : 1,
    cliponaxis: false,
  };
}

/** One closed shape for each unbroken stretch, since Plotly fills across gaps. @param {Line} line */
function band({ x, low, high, color }) {
  if (!low || !high) return [];
  /** @type {number[][]} */
  const stretches = [[]];
  for (const at of x.keys()) {
    if (finite(low[at]) !== null && finite(high[at]) !== null) stretches.at(-1)?.push(at);
    else if (stretches.at(-1)?.length) stretches.push([]);
  }
  /** @param {Floats} there @param {Floats} back */
  const around = (there, back) =>
    stretches.flatMap((s) => [...s.map((i) => there[i]), ...s.map((i) => back[i]).reverse(), null]);
  const style = { mode: "none", fill: "toself", fillcolor: color, opacity: 0.16 };
  return [{ x: around(x, x), y: around(high, low), ...style }];
}

/** Marks along the top and, for -Inf, the bottom. @param {Line[]} lines */
function faults(lines) {
  const kinds = [
    { name: "Infinity", y: 1, symbol: "triangle-up", tone: "inf" },
    { name: "-Infinity", y: 0, symbol: "triangle-down", tone: "inf" },
    { name: "NaN", y: 1, symbol: "x", tone: "nan" },
  ];
  return kinds.flatMap(({ name, y, symbol, tone }) => {
    const found = lines.flatMap((line) => line.x.filter((_, at) => String(line.y[at]) === name));
    const x = [...new Set(found)];
    const marker = { symbol, size: 8, color: color(tone) };
    const style = { mode: "markers", marker, yaxis: "y2", cliponaxis: false };
    return x.length ? [{ name, x, y: x.map(() => y), ...style }] : [];
  });
}

/** @param {Line[]} lines @param {Mark[]} marks @param {import("./cursor.js").Axis} along @returns {[number, number]} */
function rangeOf(lines, marks, along) {
  const xs = [...lines.flatMap((line) => line.x), ...marks.map((mark) => mark.step)];
  const [from, to] = zoomOf(along);
  const low = from ?? xs.reduce((a, b) => Math.min(a, b), xs[0] ?? 0);
  const high = to ?? xs.reduce((a, b) => Math.max(a, b), low);
  return low < high ? [low, high] : [high - 1, high + 1];
}

/** Drop what lies outside, but for a neighbour, so that y fits the zoom. @param {Line} line @param {number[]} range */
function clipped(line, [low, high]) {
  const { x } = line;
  const first = x.findIndex((_, at) => (x[at + 1] ?? x[at]) > low || x[at] >= low);
  const last = x.findLastIndex((_, at) => (x[at - 1] ?? x[at]) < high || x[at] <= high);
  /** @template T @param {T[]} values */
  const cut = (values) => (first < 0 ? [] : values.slice(first, last + 1));
  const ends = line.low && line.high && { low: cut(line.low), high: cut(line.high) };
  return { ...line, x: cut(x), y: cut(line.y), ...ends };
}

/** @template {Mark} M @param {M} mark @param {number} share @param {(mark: M) => void} [onPick] */
function pin(mark, share, onPick) {
  const title = `${mark.label}, step ${format.count(mark.step)}`;
  const named = { title, "aria-label": title, "data-key": title };
  const head = onPick
    ? h("button", { type: "button", onclick: () => onPick(mark), ...named })
    : h("span", { role: "img", ...named });
  return h("div", { class: `curve-mark ${mark.severity}`, style: `left:${100 * share}%` }, head);
}

/** Each line's value nearest to `x`. @param {Line[]} lines @param {number} x @param {import("./cursor.js").Axis} along */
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

/** @param {number} seconds @returns {[number, string]} */
function timeUnit(seconds) {
  if (seconds > 3 * 3600) return [3600, " h"];
  return seconds > 180 ? [60, " min"] : [1, " s"];
}

/** @param {format.Float | null | undefined} value */
function finite(value) {
  return typeof value === "number" && Number.isFinite(value) ? value : null;
}
