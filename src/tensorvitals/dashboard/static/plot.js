// The chart of histograms, PR curves and embeddings. It has no axis of steps, and so its own zoom.

import { drawing } from "./curve/drawing.js";
import { yScale } from "./curve/scales.js";
import { fill, h } from "./dom.js";

/** @typedef {{x: number, y: number, text: string}} Point The text is shown near the pointer. */
/** @typedef {{name: string, color: string, dash?: number[], points: Point[], marker?: string}} Trace */
/** @typedef {{point: Point, left: number, top: number}} Place In fractions of the chart. */
/** @typedef {{left: number, right: number, top: number, bottom: number}} Box Likewise. */

/**
 * @typedef {object} Options
 * @property {string} key A plot takes over the zoom and the hidden traces of the last with its key.
 * @property {"area" | "line" | "scatter"} kind A scatter's axes have no labels.
 * @property {number[]} [span] Values that both axes include, until the chart is zoomed.
 * @property {boolean} [hasLegend]
 * @property {boolean} [hasLabels] Whether every point's text is always shown.
 */

const [X_TICKS, Y_TICKS] = [6, 5];
const NEAR_PX = 30;
const LEAST_DRAG_PX = 15;
const HELP = "Drag, or press +, to zoom. Double-click or 0 resets. Arrows move the cursor.";

/** @type {Map<string, {hidden: Set<string>, inZoom?: (point: Point) => boolean}>} */
const views = new Map();

/** @param {Trace[]} traces @param {Options} options */
export function plot(traces, { key, kind, span = [], hasLegend, hasLabels }) {
  const view = views.get(key) ?? { hidden: new Set() };
  views.set(key, view);
  const picture = h("div", { class: "curve-picture" });
  const band = h("div", { class: "curve-band", hidden: true });
  const pointed = h("div");
  const named = { role: "group", "aria-label": `Chart. ${HELP}`, "data-key": key };
  const area = h("div", { class: "curve-area", tabindex: 0, ...named, onkeydown });
  area.append(picture, band, pointed);
  const reset = h("button", { type: "button", class: "plot-reset", onclick: unzoom }, "Show all");
  /** @type {(point: Point) => Place} */
  let placeOf;
  /** Those in sight, from left to right. @type {Place[]} */
  let placed = [];
  /** The index of the one that is pointed at, or -1. */
  let cursor = -1;
  /** @type {PointerEvent | null} */
  let grabbed = null;

  function draw() {
    const shown = traces.filter((trace) => !view.hidden.has(trace.name));
    const points = shown.flatMap((trace) => trace.points);
    const zoom = view.inZoom ? points.filter(view.inZoom) : [];
    if (!zoom.length) view.inZoom = undefined;
    reset.hidden = !view.inZoom;
    /** @param {"x" | "y"} axis @param {number} ticks */
    const scale = (axis, ticks) => {
      const values = (view.inZoom ? zoom : points).map((point) => point[axis]);
      if (kind === "area" && axis === "y") values.push(0);
      return yScale(
        [...values, ...(view.inZoom ? [] : span)].filter(Number.isFinite),
        false,
        ticks,
      );
    };
    const across = scale("x", X_TICKS);
    const up = scale("y", Y_TICKS);
    placeOf = (point) => ({ point, left: across.fraction(point.x), top: 1 - up.fraction(point.y) });
    placed = points
      .map(placeOf)
      .filter(({ left, top }) => left >= 0 && left <= 1 && top >= 0 && top <= 1);
    const lines = shown.map((trace) => lineOf(trace, kind));
    const labels = hasLabels
      ? placed.map((one) => h("span", { class: "plot-label", style: styleOf(one) }, one.point.text))
      : [];
    fill(picture, drawing(lines, across, up), labels);
    placed.sort((a, b) => a.left - b.left);
    pointAt(-1);
  }

  /** @param {number} index */
  function pointAt(index) {
    cursor = index;
    fill(pointed, placed[index] && readout(placed[index]));
  }

  /** A side of the box that is at the chart's edge also lets in later points beyond it. @param {Box} box */
  function zoomTo(box) {
    const [place, before] = [placeOf, view.inZoom];
    /** @param {number} at @param {number} low @param {number} high */
    const within = (at, low, high) => (low <= 0 || at >= low) && (high >= 1 || at <= high);
    /** @param {Point} point */
    function inZoom(point) {
      const { left, top } = place(point);
      const isInBox = within(left, box.left, box.right) && within(top, box.top, box.bottom);
      return isInBox && (!before || before(point));
    }
    if (!placed.some(({ point }) => inZoom(point))) return;
    view.inZoom = inZoom;
    draw();
  }

  function unzoom() {
    view.inZoom = undefined;
    draw();
    area.focus({ preventScroll: true });
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (way) {
      const next = cursor + way * Math.ceil(placed.length / 100);
      pointAt(Math.min(Math.max(next, 0), placed.length - 1));
    } else if (event.key === "+" || event.key === "=") {
      const { left, top } = placed[cursor] ?? { left: 0.5, top: 0.5 };
      const height = kind === "scatter" ? 0.25 : 1;
      zoomTo({ left: left - 0.25, right: left + 0.25, top: top - height, bottom: top + height });
    } else if (["0", "-", "Escape"].includes(event.key)) unzoom();
    else return;
    event.preventDefault();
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
    pointAt(distances.indexOf(least));
  }
  area.addEventListener("pointermove", onMove);
  // A pointer at rest enters the chart that a live refresh puts under it.
  area.addEventListener("pointerenter", onMove);
  area.addEventListener("pointerup", (event) => {
    const box = boxTo(event);
    if (!box.isWhole) zoomTo(box);
  });
  area.addEventListener("lostpointercapture", () => {
    grabbed = null;
    band.hidden = true;
  });
  area.addEventListener("pointerleave", () => pointAt(-1));
  area.addEventListener("blur", () => pointAt(-1));
  area.addEventListener("dblclick", unzoom);

  /** Return a button that hides or shows a trace. @param {Trace} trace */
  function legendEntry(trace) {
    const dot = h("i", { class: `dot ${trace.marker ?? ""}`, style: `color:${trace.color}` });
    const named = { title: trace.name, "data-key": trace.name };
    const button = h("button", { type: "button", ...named }, dot);
    button.ariaPressed = String(!view.hidden.has(trace.name));
    button.append(h("span", {}, trace.name));
    button.addEventListener("click", () => {
      if (!view.hidden.delete(trace.name)) view.hidden.add(trace.name);
      button.ariaPressed = String(!view.hidden.has(trace.name));
      draw();
    });
    return button;
  }

  draw();
  const legend = hasLegend && h("div", { class: "plot-legend" }, traces.map(legendEntry));
  return h(
    "div",
    { class: `plot ${kind}` },
    h("div", { class: "curve-plot" }, area, reset),
    legend,
  );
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
