// Lines, bands and axes. Positions are fractions of the chart, so it resizes without a redraw.

import { h, svg } from "../dom.js";

/** @typedef {import("../curve.js").Line} Line */
/** @typedef {import("./scales.js").Scale} Scale */

const SIDE = 10_000;
const FEW_POINTS = 24;
const FAULTS = { Infinity: "inf", "-Infinity": "inf below", NaN: "nan" };

/**
 * @param {Line[]} lines @param {Scale} across @param {Scale} up
 * @param {number} [sampleGap] The values on both sides of a gap this wide along x get dots, which
 *   show that the line between them was not measured.
 */
export function drawing(lines, across, up, sampleGap = Infinity) {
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
  function stroke({ name, x, y, color, dash, marker, first = x, last = x }) {
    const points = x.map((at, index) => point(at, y[index]));
    const segments = unbroken(points);
    // A value with no neighbour would make no line.
    const lone = segments.filter(
      (some) => x.length <= FEW_POINTS || some.every((one) => one === some[0]),
    );
    const samples = points.filter(
      (one, at) =>
        one &&
        Math.max(first[at] - (last[at - 1] ?? Infinity), (first[at + 1] ?? -Infinity) - last[at]) >=
          sampleGap,
    );
    /** @param {string} kind @param {(string | null)[]} places */
    const dots = (kind, places) =>
      places.length > 0 &&
      svg("path", { class: kind, stroke: color, d: places.map((one) => `M${one}h0`).join("") });
    const d = segments.map((some) => `M${some.join("L")}`).join("");
    return svg(
      "g",
      { class: marker, "data-name": name },
      svg("path", { class: "curve-line", stroke: color, "stroke-dasharray": dash?.join(" "), d }),
      dots("curve-samples", samples),
      dots("curve-dots", lone.flat()),
      marker?.includes("hollow") && dots("curve-holes", lone.flat()),
    );
  }
  // The first line, which is the run in focus, lies on top.
  const strokes = [
    ...lines,
    ...lines.flatMap((line) =>
      line.raw ? [{ ...line, y: line.raw, dash: undefined, marker: "raw" }] : [],
    ),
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
