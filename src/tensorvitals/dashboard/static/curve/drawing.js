// Lines, bands and axes. Positions are fractions of the chart, so it resizes without a redraw.

import { h, svg } from "../dom.js";

/** @typedef {import("../curve.js").Line} Line */
/** @typedef {import("./scales.js").Scale} Scale */

const SIDE = 10_000;
const FEW_POINTS = 24;
const FAULTS = { Infinity: "inf", "-Infinity": "inf below", NaN: "nan" };

/** @param {Line[]} lines @param {Scale} across @param {Scale} up */
export function drawing(lines, across, up) {
  /** @param {number} x @param {Line["y"][number]} y */
  function point(x, y) {
    const fraction = typeof y === "number" ? up.fraction(y) : Number.NaN;
    const fractions = [across.fraction(x), 1 - fraction];
    return Number.isFinite(fraction)
      ? fractions.map((one) => (SIDE * one).toFixed(1)).join(" ")
      : null;
  }
  /** @param {Line} line */
  function band({ x, low, high, color }) {
    if (!low || !high) return null;
    const ends = x.map((at, index) => [point(at, high[index]), point(at, low[index])]);
    const shapes = unbroken(ends.map((pair) => (pair.every(Boolean) ? pair : null))).map(
      (pairs) =>
        `M${[...pairs.map(([top]) => top), ...pairs.map(([, foot]) => foot).reverse()].join("L")}Z`,
    );
    return svg("path", { class: "curve-spread", d: shapes.join(""), fill: color });
  }
  /** @param {Line} line */
  function stroke({ name, x, y, color, isFaint, marker }) {
    const segments = unbroken(x.map((at, index) => point(at, y[index])));
    // A value with no neighbour would make no line.
    const dots = segments
      .filter((points) => x.length <= FEW_POINTS || points.every((one) => one === points[0]))
      .flat();
    const d = segments.map((points) => `M${points.join("L")}`).join("");
    return svg(
      "g",
      { class: isFaint ? "raw" : marker, "data-name": name },
      svg("path", { class: "curve-line", stroke: color, d }),
      dots.length > 0 &&
        svg("path", {
          class: "curve-dots",
          stroke: color,
          d: dots.map((one) => `M${one}h0`).join(""),
        }),
    );
  }
  // The first line, which is the run in focus, lies on top.
  const strokes = [
    ...lines.filter((line) => !line.isFaint),
    ...lines.filter((line) => line.isFaint),
  ];
  const box = {
    viewBox: `0 0 ${SIDE} ${SIDE}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  return [
    ...up.ticks.map(({ value, text }) =>
      h(
        "div",
        { class: "curve-y", style: `bottom:${100 * up.fraction(value)}%` },
        h("span", {}, text),
      ),
    ),
    ...across.ticks.map(({ value, text }) =>
      h("span", { class: "curve-x", style: `left:${100 * across.fraction(value)}%` }, text),
    ),
    svg("svg", box, lines.map(band), strokes.reverse().map(stroke)),
    ...faults(lines, across),
  ];
}

/** Marks along the top and, for -Inf, the bottom. @param {Line[]} lines @param {Scale} across */
function faults(lines, across) {
  return Object.entries(FAULTS).flatMap(([name, kind]) => {
    const xs = lines.flatMap((line) => line.x.filter((_, at) => String(line.y[at]) === name));
    const fractions = xs.map(across.fraction).filter((fraction) => fraction >= 0 && fraction <= 1);
    const places = new Set(fractions.map((fraction) => (100 * fraction).toFixed(1)));
    return [...places].map((left) =>
      h("i", { class: `curve-fault ${kind}`, style: `left:${left}%` }),
    );
  });
}

/** Split at each null. @template T @param {(T | null)[]} items */
function unbroken(items) {
  /** @type {T[][]} */
  const segments = [[]];
  for (const item of items) {
    if (item === null) segments.push([]);
    else segments[segments.length - 1].push(item);
  }
  return segments.filter((segment) => segment.length);
}
