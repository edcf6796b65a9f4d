// A layer's statistics as lines for `curveChart`.

import { INF, NAN } from "../../heatmap.js";
import { color, palette } from "../../theme.js";

/** @typedef {import("../../curve.js").Line} Line */
/** @typedef {import("../../format.js").Float[]} Floats */
/** @typedef {{name: string, signal: string, slot: number, flags: number[]} & Record<"min" | "max" | "mean" | "rms", Floats>} Tensor */
/** @typedef {{first: number[], last: number[], tensors: Tensor[]}} History */

/** One tensor gets its range, mean and rms; several, the rms of each. @param {History} history @param {Tensor[]} chosen @returns {Line[]} */
export function linesOf(history, chosen) {
  const { first, last, tensors } = withoutUnread(history, chosen);
  const x = first.map((step, at) => Math.floor((step + last[at]) / 2));
  const colors = palette();
  if (tensors.length !== 1) {
    return tensors.map((tensor, at) => {
      const name = shortName(tensor);
      return { name, color: colors[at % colors.length], x, y: withFaults(tensor) };
    });
  }
  const [tensor] = tensors;
  const [mean, low, high] = [tensor.mean, tensor.min, tensor.max].map(known);
  return [
    { name: "rms", color: colors[0], x, y: withFaults(tensor) },
    { name: "mean, min to max", color: color("faint"), x, y: mean, low, high },
  ];
}

/** Steps that recorded only gradients must not break the other lines. @param {History} history @param {Tensor[]} chosen @returns {History} */
function withoutUnread({ first, last, tensors }, chosen) {
  if (chosen.some(isGradient)) return { first, last, tensors: chosen };
  const isKept = first.map((_, at) => {
    const present = tensors.filter(({ rms, flags }) => typeof rms[at] === "number" || flags[at]);
    return !present.length || !present.every(isGradient);
  });
  /** @template T @param {T[]} values */
  const kept = (values) => values.filter((_, at) => isKept[at]);
  return {
    first: kept(first),
    last: kept(last),
    tensors: chosen.map((one) => {
      const [min, max, mean, rms] = [one.min, one.max, one.mean, one.rms].map(kept);
      return { ...one, min, max, mean, rms, flags: kept(one.flags) };
    }),
  };
}

/** @param {Tensor} tensor */
function isGradient({ signal }) {
  return signal === "weight_grad";
}

/** @param {Tensor} tensor */
export function shortName({ name, slot }) {
  return `${name.split(".").at(-1)}${slot ? ` [${slot}]` : ""}`;
}

/** Where a mask makes every step hold Inf, the line of the finite values is kept. @param {Tensor} tensor */
function withFaults({ rms, flags }) {
  const isMasked = flags.length > 2 && flags.every((flag) => flag & INF);
  return known(rms).map((value, at) => {
    if (flags[at] & NAN) return "NaN";
    return flags[at] & INF && !isMasked ? "Infinity" : value;
  });
}

/** @param {Floats} values */
function known(values) {
  return values.map((value) => (typeof value === "number" ? value : null));
}
