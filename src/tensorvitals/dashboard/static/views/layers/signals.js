// The signals, and the statistics that each one offers.

import * as format from "../../format.js";

// In the order of the menu. The signals of a run's probes follow them.
export const BUILT_IN = [
  ...["output", "output_grad", "weight", "weight_grad", "update"],
  ...["input", "input_grad", "buffer", "attribute"],
];

/** @type {[value: string, text: string][]} */
const OF_TENSORS = [
  ["rms", "rms"],
  ["abs_max", "max magnitude"],
  ["abs_mean", "mean magnitude"],
  ["std", "std"],
  ["mean", "mean"],
  ["min", "min"],
  ["max", "max"],
  ["zeros", "fraction of zeros"],
];
/** A probe's value is its row's mean. The others are over a step's calls. @type {typeof OF_TENSORS} */
const OF_PROBES = [
  ["mean", "value"],
  ["min", "min in the step"],
  ["max", "max in the step"],
];
/** @type {Record<string, string | undefined>} */
const SLOTS = { attention_max_logit: "head", attention_entropy: "head", expert_load: "expert" };

/** @param {string} signal */
export function isProbe(signal) {
  return !BUILT_IN.includes(signal);
}

/** The usual one is first. @param {string} signal @returns {typeof OF_TENSORS} */
export function statisticsOf(signal) {
  if (signal === "update") return [["update_ratio", "update ÷ weight"], ...OF_TENSORS];
  return isProbe(signal) ? OF_PROBES : OF_TENSORS;
}

/** Return what a folded line shows by default: of a probe, the end at which faults lie. @param {string} signal */
export function usualMember(signal) {
  if (!isProbe(signal)) return "own";
  return signal === "attention_entropy" ? "least" : "greatest";
}

/** Return whether a statistic is a magnitude, which is compared by factors. @param {string} statistic */
export function isSize(statistic) {
  return !["zeros", "mean", "min", "max"].includes(statistic);
}

/** Such as "rms of output". @param {string} signal @param {string} statistic */
export function subjectOf(signal, statistic) {
  const text = new Map(statisticsOf(signal)).get(statistic) ?? statistic;
  if (isProbe(signal)) return statistic === "mean" ? signal : `${signal}, ${text}`;
  return statistic === "update_ratio" ? text : `${text} of ${signal}`;
}

/** Such as "head 3". @param {string} signal @param {number} slot */
export function slotName(signal, slot) {
  return `${(Object.hasOwn(SLOTS, signal) && SLOTS[signal]) || "slot"} ${slot}`;
}

/**
 * Return the layers for which a probe has a value for each head or expert.
 * @param {string} signal @param {[name: string, slot: number][]} rows
 */
export function withSlots(signal, rows) {
  return new Set(isProbe(signal) ? rows.filter(([, slot]) => slot).map(([name]) => name) : []);
}

/** Return a function that names one of these rows. @param {string} signal @param {[name: string, slot: number][]} rows */
export function namer(signal, rows) {
  const slotted = withSlots(signal, rows);
  return (/** @type {string} */ name, /** @type {number} */ slot) => {
    if (slotted.has(name)) return `${format.layer(name)}, ${slotName(signal, slot)}`;
    return `${format.layer(name)}${slot ? ` [${slot}]` : ""}`;
  };
}
