// The chart of histograms, PR curves and embeddings. It has no axis of steps, and so its own zoom.

import { drawing } from "./curve/drawing.js";
import { yScale } from "./curve/scales.js";
import { fill, h } from "./dom.js";

/** @typedef {{x: number, y: number, text: string}} Point The text is shown near the pointer. */
/** @typedef {{name: string, color: string, dash?: number[], points: Point[], marker?: string}} Trace */
/** @typedef {{point: Point, left: number, top: number}} Place In fractions of the chart. */

/**
 * @typedef {object} Options
 * @property {"area" | "line" | "scatter"} kind A scatter's axes have no labels.
 * @property {number[]} [span] Values that both axes include, until the chart is zoomed.
 * @property {boolean} [hasLegend]
 * @property {boolean} [hasLabels] Whether every point's text is always shown.
 */

const [X_TICKS, Y_TICKS] = [6, 5];
const NEAR_PX = 30;
const LEAST_DRAG_PX = 15;

/** @param {Trace[]} traces @param {Options} options */
export function plot(traces, { kind, span = [], hasLegend, hasLabels }) {
  const picture = h("div", { class: "curve-picture" });
  const band = h("div", { class: "curve-band", hidden: true });
  const pointed = h("div");
  const help = "Chart. Drag to zoom, and double-click to reset.";
  const area = h("div", { class: "curve-area", role: "img", "aria-label": help });
  area.append(picture, band, pointed);
  let shown = traces;
  /** @type {Place[]} */
  let placed = [];
  /** @type {PointerEvent | null} */
  let grabbed = null;

  /** @param {Point[]} [zoom] The points to fit. By default, all. */
  function draw(zoom) {
    const points = shown.flatMap((trace) => trace.points);
    /** @param {"x" | "y"} axis @param {number} ticks */
    const scale = (axis, ticks) => {
      const values = [...(zoom ?? points).map((point) => point[axis]), ...(zoom ? [] : span)];
      return yScale(values.filter(Number.isFinite), false, ticks);
    };
    const across = scale("x", X_TICKS);
    const up = scale("y", Y_TICKS);
    placed = points
      .map((point) => ({ point, left: across.fraction(point.x), top: 1 - up.fraction(point.y) }))
      .filter(({ left, top }) => left >= 0 && left <= 1 && top >= 0 && top <= 1);
    const lines = shown.map((trace) => lineOf(trace, kind));
    const labels = hasLabels
      ? placed.map((one) => h("span", { class: "plot-label", style: styleOf(one) }, one.point.text))
      : [];
    fill(picture, drawing(lines, across, up), labels);
    fill(pointed);
  }

  /** Return the dragged box, in fractions. A short side spans its axis. @param {PointerEvent} end */
  function boxTo(end) {
    const start = grabbed ?? end;
    /** @param {number} a @param {number} b @param {number} size */
    const side = (a, b, size) =>
      Math.abs(a - b) < LEAST_DRAG_PX ? [0, 1] : [Math.min(a, b) / size, Math.max(a, b) / size];
    const { x, y, width, height } = area.getBoundingClientRect();
    const [left, right] = side(start.clientX - x, end.clientX - x, width);
    const [top, bottom] = side(start.clientY - y, end.clientY - y, height);
    return { left, right, top, bottom, isWhole: right - left === 1 && bottom - top === 1 };
  }

  area.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    grabbed = event;
    area.setPointerCapture(event.pointerId);
  });
  /** @param {PointerEvent} event */
  function onMove(event) {
    const box = boxTo(event);
    const margins = [box.top, 1 - box.right, 1 - box.bottom, box.left];
    band.style.inset = margins.map((margin) => `${100 * Math.max(margin, 0)}%`).join(" ");
    band.hidden = box.isWhole;
    const { width, height } = area.getBoundingClientRect();
    const distances = placed.map(({ left, top }) =>
      Math.hypot(left * width - event.offsetX, top * height - event.offsetY),
    );
    const least = distances.reduce((a, b) => Math.min(a, b), NEAR_PX);
    const near = placed[distances.indexOf(least)];
    fill(pointed, near && readout(near));
  }
  area.addEventListener("pointermove", onMove);
  // A pointer at rest enters the chart that a live refresh puts under it.
  area.addEventListener("pointerenter", onMove);
  area.addEventListener("pointerup", (event) => {
    const box = boxTo(event);
    const inside = placed.filter(
      ({ left, top }) =>
        left >= box.left && left <= box.right && top >= box.top && top <= box.bottom,
    );
    if (!box.isWhole && inside.length) draw(inside.map(({ point }) => point));
  });
  area.addEventListener("lostpointercapture", () => {
    grabbed = null;
    band.hidden = true;
  });
  area.addEventListener("pointerleave", () => fill(pointed));
  area.addEventListener("dblclick", () => draw());

  /** Return a button that hides or shows a trace. @param {Trace} trace */
  function legendEntry(trace) {
    const dot = h("i", { class: `dot ${trace.marker ?? ""}`, style: `color:${trace.color}` });
    const named = { title: trace.name, "data-key": trace.name };
    const button = h("button", { type: "button", ...named, "aria-pressed": "true" }, dot);
    button.append(h("span", {}, trace.name));
    button.addEventListener("click", () => {
      shown = traces.filter((one) => shown.includes(one) !== (one === trace));
      button.ariaPressed = String(shown.includes(trace));
      draw();
    });
    return button;
  }

  draw();
  const legend = hasLegend && h("div", { class: "plot-legend" }, traces.map(legendEntry));
  return h("div", { class: `plot ${kind}` }, h("div", { class: "curve-plot" }, area), legend);
}

/** @param {Trace} trace @param {Options["kind"]} kind @returns {import("./curve.js").Line} */
function lineOf({ points: all, ...look }, kind) {
  const points = all.filter((point) => Number.isFinite(point.x));
  const x = points.map((point) => point.x);
  const y = points.map((point) => point.y);
  if (kind === "area") return { ...look, x, y, low: y.map(() => 0), high: y };
  if (kind === "line") return { ...look, x, y };
  // A value between two breaks is drawn as a dot.
  return { ...look, x: x.flatMap((one) => [one, one]), y: y.flatMap((one) => [one, null]) };
}

/** @param {Place} place */
function styleOf({ left, top }) {
  return `left:${100 * left}%;top:${100 * top}%`;
}

/** Return a ring around a point, and its text. @param {Place} place */
function readout(place) {
  return [
    h("i", { class: "plot-pointed", style: styleOf(place) }),
    h("div", { class: `curve-readout ${place.left > 0.5 ? "left" : ""}` }, place.point.text),
  ];
}
