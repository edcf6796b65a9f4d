// Converts the server's map, with a row for each tensor, into the cells of the visible lines.

import { isProbe, isSize } from "./signals.js";

/** @typedef {import("../../heatmap.js").Options} Options */
/** @typedef {{read: number, of: number, periods: [period: number, from: number][]}} Sampling */
/**
 * @typedef {object} Answer
 * @property {[name: string, slot: number][]} rows
 * @property {number[]} first
 * @property {number[]} last
 * @property {([number, number] | null)[]} merged The steps of a column that the disk budget merged.
 * @property {string} values Float32, in base64.
 * @property {string} flags
 * @property {string} offsets Each cell's step from its column's first, in one or four bytes, if any.
 * @property {[number, number]} span
 * @property {Sampling | null} sampling Null if every step was read.
 * @property {Record<string, string[]>} names The layers that have each signal.
 * @property {string[]} modes
 */
/** @typedef {ReturnType<typeof unpacked>} LayerMap */

/** What a folded line can show of its rows. @type {[value: string, text: string][]} */
export const FOLDED = [
  ["own", "own value"],
  ["greatest", "greatest"],
  ["least", "least"],
  ["unusual", "most unusual"],
];
const FACTORS = [2, 10]; // the narrowest relative scale, and the widest
const LEAST_DEPARTURE = 0.5; // the narrowest relative scale of a statistic that is not a size
const DECADES = 12; // the most that an absolute scale spans
const LOG_FROM = 100; // the ratio of a probe's extremes that needs a log scale

/** @param {Answer} answer @param {string} signal @param {string} statistic */
export function unpacked(answer, signal, statistic) {
  const values = new Float32Array(bytes(answer.values).buffer);
  const columns = answer.first.length;
  const relative = new Float32Array(values.length);
  for (const row of answer.rows.keys()) {
    const own = values.subarray(row * columns, (row + 1) * columns);
    relative.set(relativeOf(own, statistic), row * columns);
  }
  const packed = bytes(answer.offsets);
  const offsets = packed.length > values.length ? new Uint32Array(packed.buffer) : packed;
  const flags = bytes(answer.flags);
  return { ...answer, signal, statistic, columns, values, relative, flags, offsets };
}

/**
 * Return which of its rows a line shows. A folded one with no tensor of its own, such as a
 * ModuleList or any module under "weight", has the median one in place of it. An open one has none.
 * @param {import("./tree.js").Line} line @param {string} folded
 */
export function choiceOf({ node, isOpen }, folded) {
  if (isOpen || !node.children.length) return "own";
  return folded === "own" && node.row === null ? "median" : folded;
}

/**
 * Each cell is that of one row, its source. A folded line also has the faults of all its rows.
 * @param {LayerMap} map
 * @param {import("./tree.js").Line[]} lines
 * @param {boolean} isRelative
 * @param {string} folded
 */
export function cellsOf(map, lines, isRelative, folded) {
  const { columns } = map;
  const plain = new Float32Array(lines.length * columns).fill(Number.NaN);
  const relative = plain.slice();
  const flags = new Uint8Array(plain.length);
  const sources = new Int32Array(plain.length).fill(-1);
  lines.forEach((line, index) => {
    const own = line.node.row === null ? [] : [line.node.row];
    const rows = line.isOpen ? own : line.node.members;
    const choice = choiceOf(line, folded);
    for (let column = 0; column < columns; column++) {
      const cell = index * columns + column;
      const source = choice === "own" ? own[0] : chosenRow(map, rows, column, choice);
      for (const row of rows) flags[cell] |= map.flags[row * columns + column];
      if (source === undefined) continue;
      sources[cell] = source;
      plain[cell] = map.values[source * columns + column];
      relative[cell] = map.relative[source * columns + column];
    }
    // Its source changes from step to step, so the line is compared with its own history.
    if (!["own", "unusual"].includes(choice)) {
      const all = plain.subarray(index * columns, (index + 1) * columns);
      relative.set(relativeOf(all, map.statistic), index * columns);
    }
  });
  const values = isRelative ? relative : plain;
  return { values, relative, flags, sources, ...scaleOf(map, values, isRelative) };
}

/**
 * Return the row with the "least", "greatest", "median" or most "unusual" value in a column.
 * @param {LayerMap} map @param {number[]} rows @param {number} column @param {string} choice
 * @returns {number | undefined}
 */
export function chosenRow({ columns, statistic, values, relative }, rows, column, choice) {
  const known = rows.filter((row) => !Number.isNaN(values[row * columns + column]));
  const departure = isSize(statistic) ? Math.log : Number;
  const keys = Float32Array.from(known, (row) => {
    const cell = row * columns + column;
    return choice === "unusual" ? Math.abs(departure(relative[cell])) : values[cell];
  });
  const place = { least: 0, median: keys.length >> 1 }[choice] ?? keys.length - 1;
  return known[keys.indexOf(keys.toSorted()[place])];
}

/** @param {LayerMap} map @param {Float32Array} values @param {boolean} isRelative @returns {Pick<Options, "scale" | "domain">} */
function scaleOf({ signal, statistic }, values, isRelative) {
  if (isProbe(signal) && !isRelative) {
    const known = values.filter((value) => !Number.isNaN(value)).sort();
    const [low, high] = [known[0], known[known.length - 1]];
    if (low > 0 && high > LOG_FROM * low) return { scale: "log" };
    if (high > 0 && -low > high / LOG_FROM) return { scale: "diverging" };
    if (!low && !high) return { scale: "linear", domain: [0, 1] };
    // It reaches at least halfway to zero, or else a slight spread would look like a collapse.
    return { scale: "linear", domain: [Math.min(low, high / 2), Math.max(high, low / 2)] };
  }
  if (!isSize(statistic)) {
    if (isRelative) {
      const reach = values.reduce(
        (most, one) => Math.max(most, Math.abs(one) || 0),
        LEAST_DEPARTURE,
      );
      return { scale: "diverging", domain: [-reach, reach] };
    }
    if (statistic !== "zeros") return { scale: "diverging" };
    return { scale: "linear", domain: [0, 1] };
  }
  const sorted = values.filter((value) => value > 0).sort();
  const at = (/** @type {number} */ fraction) =>
    sorted[Math.round(fraction * (sorted.length - 1))] ?? 1;
  // The ends saturate, so that one outlier does not wash out the other colours.
  if (!isRelative) {
    const high = at(0.999);
    const low = Math.min(Math.max(at(0.005), high / 10 ** DECADES), high / FACTORS[0]);
    return { scale: "log", domain: [low, high] };
  }
  const factor = Math.min(Math.max(at(0.995), 1 / at(0.005), FACTORS[0]), FACTORS[1]);
  return { scale: "ratio", domain: [1 / factor, factor] };
}

/** @param {Float32Array} values @param {string} statistic */
function relativeOf(values, statistic) {
  return isSize(statistic) ? factors(values) : departures(values);
}

/** Divide the values by their median. @param {Float32Array} values */
function factors(values) {
  const typical = median(values.filter((value) => value > 0));
  return values.map((value) => (typical ? value / typical : value + 1));
}

/** Subtract the median, and divide by the largest magnitude. @param {Float32Array} values */
function departures(values) {
  const known = values.filter((value) => !Number.isNaN(value));
  const largest = known.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const typical = median(known);
  return values.map((value) => (value - typical) / (largest || 1));
}

/** @param {Float32Array} values */
function median(values) {
  return values.toSorted()[values.length >> 1];
}

/** @param {string} text */
function bytes(text) {
  const letters = atob(text);
  return new Uint8Array(letters.length).map((_, at) => letters.charCodeAt(at));
}
