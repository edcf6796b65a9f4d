// The text of a line chart: the values at the cursor, the legend, and what the chart leaves out.

import { h } from "../dom.js";
import * as format from "../format.js";
import { swatch } from "../theme.js";
import { nearest } from "./cursor.js";
import { timeUnit } from "./scales.js";

/** @typedef {import("../curve.js").Line} Line */

const MOST_VALUES = 3; // of a metric that was logged several times in one step

/**
 * Return each line's values nearest to `x`.
 * @param {Line[]} lines @param {number} x @param {import("./cursor.js").Axis} axis @param {string} [unit]
 */
export function readings(lines, x, axis, unit) {
  const filled = lines.filter((line) => line.x.length);
  /** @param {Line} line */
  function placeIn(line) {
    const index = nearest(line.x, x);
    const at = line.x[index];
    if (axis === "step") return format.steps(line.first?.[index] ?? at, line.last?.[index] ?? at);
    const [seconds, suffix] = timeUnit(at);
    return format.number(at / seconds) + suffix;
  }
  /** @param {Line} line @param {Line["y"]} values */
  function textOf(line, values) {
    const at = line.x[nearest(line.x, x)];
    const found = values.filter((y, index) => line.x[index] === at && y !== null);
    const texts = found.slice(0, MOST_VALUES).map((y) => format.number(y));
    return [texts.join(", ") || "–", found.length > MOST_VALUES && "…", unit]
      .filter(Boolean)
      .join(" ");
  }
  // The cursor may come from another chart, at a step that this one does not have.
  const exact = filled.find((line) => line.x.includes(x));
  const heading = exact && placeIn(exact);
  const labels = format.distinctParts(filled.map((line) => line.name));
  const rows = filled.map((line, index) =>
    h(
      "div",
      {},
      swatch(line),
      line.raw && [
        h("span", {}, "raw"),
        h("b", {}, textOf(line, line.raw)),
        h("span", {}, "smoothed"),
      ],
      h("b", {}, textOf(line, line.y)),
      placeIn(line) !== heading && h("span", {}, `at ${placeIn(line)}`),
      line.note && h("span", { class: "name" }, line.note),
      filled.length > 1 && h("span", { class: "name", title: line.name }, labels[index]),
    ),
  );
  return [heading && h("div", { class: "faint" }, heading), ...rows];
}

/** @param {Line[]} lines @param {boolean} hasLegend */
export function legend(lines, hasLegend) {
  return lines.map((line) => {
    if (line.problem) return h("span", { class: "problem" }, `${line.name}: ${line.problem}`);
    return hasLegend && h("span", {}, swatch(line), line.name);
  });
}

/** Say what a log scale cannot show. @param {Line[]} lines @param {boolean} isLog Whether it is in use. */
export function logNote(lines, isLog) {
  const counts = lines.map(
    ({ notPositive, raw, y }) =>
      notPositive ?? (raw ?? y).filter((value) => typeof value === "number" && value <= 0).length,
  );
  const count = counts.reduce((sum, one) => sum + one, 0);
  if (!count) return null;
  // Without a count from the server, one point may stand for many values.
  const bound = lines.some((line) => line.x.length && line.notPositive === undefined);
  const text = isLog
    ? `The log scale leaves out ${bound ? "at least " : ""}${format.counted(count, "value")} ≤ 0`
    : "No value is positive, so the scale is linear";
  return h("span", { class: "omitted" }, text);
}
