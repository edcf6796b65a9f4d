// Converts the server's map, with a row for each tensor, into the cells of the visible lines.

/** @typedef {import("../../heatmap.js").Options} Options */
/**
 * @typedef {object} Answer
 * @property {[name: string, slot: number][]} rows
 * @property {number[]} first
 * @property {number[]} last
 * @property {number[]} merged For each column, the steps that the disk budget made one, or 0.
 * @property {string} values Float32, in base64.
 * @property {string} flags
 * @property {Record<string, string[]>} names The layers that have each signal.
 * @property {string[]} modes
 */
/** @typedef {ReturnType<typeof unpacked>} LayerMap */

/** @type {[value: string, text: string][]} */
export const STATISTICS = [
  ["update_ratio", "update ÷ weight"],
  ["rms", "rms"],
  ["abs_max", "max magnitude"],
  ["abs_mean", "mean magnitude"],
  ["std", "std"],
  ["mean", "mean"],
  ["min", "min"],
  ["max", "max"],
  ["zeros", "fraction of zeros"],
];
const SIGNED = ["mean", "min", "max"];
const FACTORS = [2, 10]; // the narrowest relative scale, and the widest
const DECADES = 12; // the most that an absolute one spans

/** @param {string} statistic */
export function isSize(statistic) {
  return statistic !== "zeros" && !SIGNED.includes(statistic);
}

/** @param {Answer} answer @param {string} statistic */
export function unpacked(answer, statistic) {
  const values = new Float32Array(bytes(answer.values).buffer);
  const columns = answer.first.length;
  const relative = new Float32Array(values.length);
  for (const row of answer.rows.keys()) {
    const own = values.subarray(row * columns, (row + 1) * columns);
    relative.set(isSize(statistic) ? factors(own) : departures(own), row * columns);
  }
  return { ...answer, statistic, columns, values, relative, flags: bytes(answer.flags) };
}

/**
 * A line with several rows shows, in each column, the one that stands out most, and all their faults.
 * @param {LayerMap} map
 * @param {import("./tree.js").Line[]} lines
 * @param {boolean} isRelative
 */
export function cellsOf(map, lines, isRelative) {
  const { columns } = map;
  const given = isRelative ? map.relative : map.values;
  const isFactor = isRelative && isSize(map.statistic);
  const values = new Float32Array(lines.length * columns).fill(Number.NaN);
  const flags = new Uint8Array(values.length);
  const sources = new Int32Array(values.length);
  lines.forEach(({ node, isOpen }, line) => {
    const rows = isOpen && node.row !== null ? [node.row] : node.members;
    for (let column = 0; column < columns; column++) {
      const cell = line * columns + column;
      let most = -1;
      sources[cell] = rows[0];
      for (const row of rows) {
        const [value, flag] = [given[row * columns + column], map.flags[row * columns + column]];
        const size = isFactor ? Math.max(value, 1 / value) : Math.abs(value);
        const hasNewFault = (flags[cell] | flag) !== flags[cell];
        if (hasNewFault || (size > most && !flags[cell])) sources[cell] = row;
        if (size > most) [most, values[cell]] = [size, value];
        flags[cell] |= flag;
      }
    }
  });
  return { values, flags, sources, ...scaleOf(map, values, isRelative) };
}

/** @param {LayerMap} map @param {Float32Array} values @param {boolean} isRelative @returns {Pick<Options, "scale" | "domain">} */
function scaleOf({ statistic }, values, isRelative) {
  if (!isSize(statistic)) {
    if (isRelative || statistic !== "zeros") return { scale: "diverging" };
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
