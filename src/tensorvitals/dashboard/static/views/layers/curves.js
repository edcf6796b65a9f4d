// A layer's statistics as lines for `curveChart`.

import { INF, NAN } from "../../heatmap.js";
import { color, palette, styleAt } from "../../theme.js";
import { isProbe, slotName } from "./signals.js";

/** @typedef {import("../../curve.js").Line} Line */
/** @typedef {import("../../format.js").Float[]} Floats */
/**
 * @typedef {Record<"min" | "max" | "mean" | "rms", Floats> & {name: string, signal: string, slot: number,
 *   flags: number[], offsets: {rms?: number[], mean?: number[]}}} Tensor
 *   An offset is a value's step, counted from the first of its column.
 */
/** @typedef {{first: number[], merged: ([number, number] | null)[], tensors: Tensor[]}} History */

const MOST_SLOTS = 12;

/**
 * One tensor gets its range, mean and rms; several, the rms of each; a probe, the value of each slot.
 * @param {History} history @param {Tensor[]} tensors @param {number | null} slot The chosen one.
 * @returns {Line[]}
 */
export function linesOf(history, tensors, slot) {
  const [tensor] = tensors;
  if (isProbe(tensor.signal)) {
    const [hasSlots, hasNames] = [
      tensors.some((one) => one.slot > 0),
      tensors.some((one) => one.name !== tensor.name),
    ];
    /** @param {Tensor} one */
    const nameOf = ({ name, signal, slot }) =>
      [hasNames && name.split(".").at(-1), hasSlots && slotName(signal, slot)].filter(Boolean);
    return fewSlots(tensors, slot).map((one, at) => ({
      name: nameOf(one).join(", ") || one.signal,
      ...styleAt(at),
      ...pointsOf(history, one, "mean"),
    }));
  }
  if (tensors.length > 1) {
    return tensors.map((one, at) => {
      return { name: shortName(one), ...styleAt(at), ...pointsOf(history, one, "rms") };
    });
  }
  const columns = columnsOf(history, tensor);
  const [y, low, high] = [tensor.mean, tensor.min, tensor.max].map((values) =>
    columns.map((at) => known(values[at])),
  );
  const range = { ...pointsOf(history, tensor, "mean"), y, low, high };
  return [
    { name: "rms", color: palette()[0], ...pointsOf(history, tensor, "rms") },
    { name: "mean, min to max", color: color("faint"), ...range },
  ];
}

/** Of many heads or experts, keep the chosen one, and those that end greatest and least. @param {Tensor[]} tensors @param {number | null} slot */
function fewSlots(tensors, slot) {
  if (tensors.length <= MOST_SLOTS) return tensors;
  const end = (/** @type {Tensor} */ { mean }) => mean.findLast((y) => typeof y === "number") ?? 0;
  const sorted = tensors.toSorted((a, b) => end(b) - end(a));
  const chosen = tensors.filter((one) => one.slot === slot);
  return [...new Set([...chosen, ...sorted.slice(0, 3), ...sorted.slice(-2)])];
}

/** Return each value at the step where it was measured. @param {History} history @param {Tensor} tensor @param {"rms" | "mean"} statistic */
function pointsOf(history, tensor, statistic) {
  const { flags, offsets } = tensor;
  const columns = columnsOf(history, tensor);
  const read = columns.filter((at) => isRead(tensor, at));
  // Where a mask makes every step hold Inf, the line of the finite values is kept.
  const isMasked = read.length > 2 && read.every((at) => flags[at] & INF);
  const x = columns.map((at) => history.first[at] + (offsets[statistic]?.[at] ?? 0));
  const [first, last] = [0, 1].map((end) =>
    columns.map((at, index) => history.merged[at]?.[end] ?? x[index]),
  );
  const y = columns.map((at) => {
    if (flags[at] & NAN) return "NaN";
    return flags[at] & INF && !isMasked ? "Infinity" : known(tensor[statistic][at]);
  });
  return { x, y, first, last };
}

/** Return the columns in which a tensor was read, and the long gaps, which break its line. @param {History} history @param {Tensor} tensor */
function columnsOf({ first, tensors }, tensor) {
  return [...first.keys()].filter(
    (at) => isRead(tensor, at) || !tensors.some((one) => isRead(one, at)),
  );
}

/** @param {Tensor} tensor @param {number} column */
function isRead({ rms, flags }, column) {
  return typeof rms[column] === "number" || flags[column] > 0;
}

/** @param {Tensor} tensor */
export function shortName({ name, slot }) {
  return `${name.split(".").at(-1)}${slot ? ` [${slot}]` : ""}`;
}

/** @param {Floats[number]} value */
function known(value) {
  return typeof value === "number" ? value : null;
}
