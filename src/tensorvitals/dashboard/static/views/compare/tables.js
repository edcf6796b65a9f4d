// The diff in words and numbers.

import { h, withCode } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { inLayers } from "../layers/place.js";

/**
 * @typedef {object} Difference
 * @property {number} step
 * @property {number | null} rank
 * @property {string} name
 * @property {string} signal
 * @property {number} slot
 * @property {string} mode
 * @property {string} evidence
 * @property {Record<string, format.Float>} a
 * @property {Record<string, format.Float>} b
 * @property {{differing: number, count: number, largest: format.Float, index: number[]} | null} elements
 */
/**
 * @typedef {object} Diff
 * @property {"identical" | "close" | "different" | "incomparable"} verdict
 * @property {string} summary
 * @property {string | null} cause
 * @property {string[]} explanation
 * @property {number | null} rtol
 * @property {number | null} atol
 * @property {Difference | null} first
 * @property {Difference[]} metrics
 * @property {{name: string, a: unknown, b: unknown}[]} settings
 * @property {Record<string, string>} renamed
 * @property {string[]} only_in_a
 * @property {string[]} only_in_b
 * @property {{tensors: number, metric_values: number, first_step: number | null, last_step: number}} compared
 * @property {string[]} limits
 * @property {string[]} signals
 */

const TONES = {
  identical: "finished",
  close: "finished",
  different: "error",
  incomparable: "warning",
};
const MOST_NAMES = 6;

/** @param {Diff} diff */
export function verdict({ verdict, summary, cause, explanation, first }) {
  const inLayer = first && first.signal !== "metric" ? first : null;
  const found = inLayer?.elements;
  const there = inLayer && {
    layer: inLayer.name,
    signal: inLayer.signal,
    step: inLayer.step,
    rank: inLayer.rank,
  };
  const values = {
    ...there,
    view: "tensors",
    "tensors.at": found?.index.join(),
    "tensors.only": null,
    "tensors.window": null,
  };
  const text = h(
    "div",
    { class: "words" },
    h("h2", {}, h("span", { class: `badge ${TONES[verdict]}` }, verdict), " ", summary),
    cause && h("p", {}, h("span", { class: "faint" }, "Cause "), h("b", {}, cause)),
    explanation.map((line) => h("p", {}, withCode(line))),
    found &&
      h(
        "p",
        {},
        `${format.count(found.differing)} of ${format.count(found.count)} dumped values differ, `,
        `by up to ${format.number(found.largest)}, at `,
        h("a", { href: state.link(values) }, `[${found.index.join(", ")}]`),
        ".",
      ),
    there &&
      h(
        "p",
        {},
        h("a", { href: state.link(inLayers({ ...there, mode: inLayer?.mode })) }, "Open in Layers"),
      ),
  );
  return [text, first && first.evidence !== "fingerprint" && evidence(first)];
}

/** @param {Diff} diff */
export function sections(diff) {
  const settings = diff.settings.map(({ name, a, b }) => [
    name,
    ...[a, b].map((one) => format.setting(one ?? undefined)),
  ]);
  const metrics = diff.metrics.map(({ name, step, a, b }) => [
    name,
    format.count(step),
    ...apart(a.value, b.value),
  ]);
  /** @param {string} title @param {import("../../dom.js").Child | import("../../dom.js").Child[]} body */
  const card = (title, body) =>
    h(
      "section",
      { class: "card", "aria-label": title },
      h("h2", {}, title),
      h("div", { class: "scrolls" }, body),
    );
  return [
    card("Settings that differ", table(["setting", "A", "B"], settings)),
    card("Metrics that differ", table(["metric", "from step", "A", "B"], metrics)),
    card(
      "What was compared",
      extent(diff).map((line) => h("p", {}, withCode(line))),
    ),
  ];
}

/** @param {Difference} first */
function evidence({ a, b }) {
  const isSample = [a, b].some((row) => Number.isFinite(row.mean) && !Number.isFinite(row.min));
  const extremes = isSample ? [] : ["min", "max"];
  const always = ["value", ...extremes, "mean", "std"].filter((name) => name in a);
  const names = [...always, ...["zeros", "nans", "infs"].filter((name) => a[name] !== b[name])];
  const pairs = names.map((name) => apart(a[name], b[name]));
  return table(
    ["", ...names],
    ["A", "B"].map((run, side) => [run, ...pairs.map((pair) => pair[side])]),
  );
}

/** @param {Diff} diff */
function extent({ compared, renamed, only_in_a, only_in_b, first, metrics, limits }) {
  const amounts = `${format.counted(compared.tensors, "tensor")} and ${format.counted(compared.metric_values, "metric value")}`;
  const matched = Object.entries(renamed).map((pair) => pair.join(" = "));
  const lists = Object.entries({
    Matched: matched,
    "Only in A": only_in_a,
    "Only in B": only_in_b,
  });
  return [
    compared.first_step === null
      ? "Nothing."
      : `${amounts} of ${format.steps(compared.first_step, compared.last_step)}.`,
    ...(!first && metrics.length
      ? ["The metrics that differ do not decide whether the runs do."]
      : []),
    ...lists
      .filter(([, names]) => names.length)
      .map(([title, names]) => `${title}: ${some(names)}.`),
    ...limits,
  ];
}

/** @param {string[]} heads @param {string[][]} rows */
function table(heads, rows) {
  if (!rows.length) return h("p", { class: "faint" }, "None.");
  /** @param {"th" | "td"} tag @param {string[]} cells */
  const line = (tag, cells) =>
    h(
      "tr",
      {},
      cells.map((cell) => h(tag, {}, cell)),
    );
  return h(
    "table",
    {},
    h("thead", {}, line("th", heads)),
    h(
      "tbody",
      {},
      rows.map((row) => line("td", row)),
    ),
  );
}

/** Write two numbers with enough digits to tell them apart. @param {format.Float} a @param {format.Float} b */
function apart(a, b) {
  let digits = 4;
  while (a !== b && digits < 17 && format.number(a, digits) === format.number(b, digits)) digits++;
  return [format.number(a, digits), format.number(b, digits)];
}

/** @param {string[]} names */
function some(names) {
  const more = names.length - MOST_NAMES;
  return (
    names.slice(0, MOST_NAMES).join(", ") + (more > 0 ? ` and ${format.count(more)} more` : "")
  );
}
