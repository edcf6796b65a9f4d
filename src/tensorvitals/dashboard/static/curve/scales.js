// Maps values to fractions of an axis, and picks round values for its ticks.

import * as format from "../format.js";

/** @typedef {{fraction: (value: number) => number, ticks: {value: number, text: string}[]}} Scale */

const DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 15 });
const PADDING = 0.04;
const PREFIXES = ["", "k", "M", "G", "T"];

/** @param {number[]} range @param {import("./cursor.js").Axis} axis @param {number} most @returns {Scale} */
export function xScale([low, high], axis, most) {
  const [unit, suffix] = axis === "time" ? timeUnit(high) : [1, ""];
  const values = roundValues(low / unit, high / unit, most, axis === "step" ? 1 : 0);
  const ticks = labelled(values).map(({ value, text }) => ({
    value: value * unit,
    text: text + suffix,
  }));
  return { fraction: (x) => (x - low) / (high - low), ticks };
}

/**
 * A log scale cannot place values <= 0. If no value is positive, the scale is linear.
 * @param {number[]} values All finite.
 * @param {boolean} log
 * @param {number} most
 * @returns {Scale}
 */
export function yScale(values, log, most) {
  const isLog = log && values.some((value) => value > 0);
  // Halved, so that no difference overflows.
  const place = isLog ? Math.log10 : (/** @type {number} */ value) => value / 2;
  const places = values.map(place).filter(Number.isFinite);
  const least = places.reduce((a, b) => Math.min(a, b), places[0] ?? 0);
  const greatest = places.reduce((a, b) => Math.max(a, b), least);
  const isFlat = greatest - least <= 1e-12 * Math.abs(least);
  const room = isFlat ? (isLog ? 0.3 : Math.abs(least) / 4 || 0.5) : PADDING * (greatest - least);
  const [low, high] = [least - room, greatest + room];
  const ticks = isLog ? logTicks(low, high, most) : labelled(roundValues(2 * low, 2 * high, most));
  return { fraction: (y) => (place(y) - low) / (high - low), ticks: values.length ? ticks : [] };
}

/** @param {number} seconds @returns {[number, string]} */
export function timeUnit(seconds) {
  if (seconds > 3 * 3600) return [3600, " h"];
  return seconds > 180 ? [60, " min"] : [1, " s"];
}

/** Return the multiples of 1, 2 or 5 times a power of ten. @param {number} low @param {number} high @param {number} most */
function roundValues(low, high, most, leastGap = 0) {
  const rough = Math.max((high - low) / most, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.ceil(low / gap);
  const length = Math.min(Math.floor(high / gap) - first + 1, most + 1);
  return Array.from({ length }, (_, index) => +((first + index) * gap).toPrecision(15));
}

/** @param {number} low @param {number} high Powers of ten. @param {number} most */
function logTicks(low, high, most) {
  if (high - low < 1) return labelled(roundValues(10 ** low, 10 ** high, most));
  const factors = [
    [1, 2, 5],
    [1, 3],
  ].find((some) => some.length * (high - low) <= most + 1);
  const powers = factors
    ? roundValues(Math.floor(low), high, 2 * most, 1)
    : roundValues(low, high, most, 1);
  return powers
    .flatMap((power) => (factors ?? [1]).map((factor) => Number(`${factor}e${power}`)))
    .filter((value) => Math.log10(value) >= low && Math.log10(value) <= high)
    .map((value) => ({ value, text: format.number(value) }));
}

/** Format ticks with enough digits to distinguish them. @param {number[]} values */
function labelled(values) {
  const size = Math.max(...values.map(Math.abs));
  const isClose = size < 1e8 && values[1] - values[0] < size / 1000;
  const thousands = size >= 1e4 && size < 1e15 && !isClose ? Math.floor(Math.log10(size) / 3) : 0;
  return values.map((value) => {
    const scaled = +(value / 1000 ** thousands).toPrecision(15);
    if (!value) return { value, text: "0" };
    if (size < 1e-3 || size >= 1e15) return { value, text: value.toExponential().replace("+", "") };
    return { value, text: DIGITS.format(scaled) + PREFIXES[thousands] };
  });
}
