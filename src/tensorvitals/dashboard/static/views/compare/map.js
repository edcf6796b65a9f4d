// Where two runs differ: tensors in the order of execution, against steps.

import { fill, h, notice } from "../../dom.js";
import * as format from "../../format.js";
import { colorScale } from "../../heatmap/scale.js";
import { heatMap, NAN } from "../../heatmap.js";
import * as state from "../../state.js";
import { inLayers } from "../layers/place.js";

/** @typedef {import("./tables.js").Difference} Difference */
/**
 * @typedef {object} Gaps
 * @property {{name: string, signal: string, slot: number, mode: string, label: string}[]} rows
 * @property {number} first_step
 * @property {number} last_step
 * @property {number} width Steps in a column.
 * @property {format.Float[][]} cells
 */

const [NOT_COMPARED, AGREES] = [-2, -1];
// Places on the diverging scale. Agreement is pale, and the least difference is much stronger, so
// lightness alone tells them apart.
const [AGREEING, LEAST] = [-0.2, 0.42];
const NO_GAP = 1e-9;

export function gapMap() {
  const [map, key] = [heatMap(), h("div", { class: "key faint" })];
  let revealed = "";
  return {
    element: h("div", {}, map.element, key),
    /** @param {Gaps} gaps @param {Difference | null} first @param {boolean} isExact */
    draw({ rows, first_step, last_step, width, cells }, first, isExact) {
      const gaps = cells.flat().map(Number);
      const sized = gaps
        .filter((gap) => gap >= 0 && gap < Infinity)
        .map((gap) => Math.max(gap, NO_GAP));
      const [low, high] = [Math.min, Math.max].map((pick) =>
        sized.reduce((a, b) => pick(a, b), sized[0]),
      );
      /** @param {number} gap */
      function place(gap) {
        if (gap < 0) return gap === AGREES ? AGREEING : Number.NaN;
        const fraction =
          high > low ? Math.log(Math.max(gap, low) / low) / Math.log(high / low) : 0.5;
        return LEAST + (1 - LEAST) * Math.min(fraction, 1);
      }
      const starts = (cells[0] ?? []).map((_, column) => first_step + column * width);
      const ends = starts.map((start) => Math.min(start + width - 1, last_step));
      const keys = /** @type {const} */ (["name", "signal", "slot", "mode"]);
      const marked = first && first.step >= first_step && first.step <= last_step ? first : null;
      const row = rows.findIndex((one) => keys.every((key) => one[key] === marked?.[key]));
      const column = Math.floor(((first?.step ?? 0) - first_step) / width);
      map.element.hidden = !rows.length;
      if (!rows.length) return fill(key, notice("No tensor was compared in these steps."));
      const agreeing = isExact ? "identical" : "within the tolerance";
      map.draw({
        title: "The gap between the runs",
        runs: state.all("run").slice(0, 2),
        rows: rows.length,
        columns: starts.length,
        values: gaps.map(place),
        flags: gaps.map((gap) => (gap === Infinity ? NAN : 0)),
        scale: "diverging",
        domain: [-1, 1],
        label: (at) =>
          h("span", { title: rows[at].label, class: at === row && "first" }, rows[at].label),
        labelWidth: Math.min(16 + 7.4 * Math.max(0, ...rows.map((one) => one.label.length)), 300),
        first: starts,
        last: ends,
        marks: row < 0 ? [] : [{ row, column, text: "The runs diverge here." }],
        selected: row < 0 ? {} : { row, column },
        describe(at, column) {
          const when = format.steps(starts[column], ends[column]);
          return `${rows[at].label}\n${when}: ${inWords(Number(cells[at][column]), agreeing)}`;
        },
        onZoom: (from, to) => state.set({ from, to }, { push: true }),
        onPick(at, column) {
          const { name, signal, mode } = rows[at];
          state.set(inLayers({ layer: name, signal, mode, step: starts[column] }), { push: true });
        },
      });
      const target = JSON.stringify([row, column, rows[0]]);
      if (target !== revealed && (marked || !first)) map.reveal(Math.max(row, 0));
      revealed = target;

      const scale = colorScale("diverging", [-1, 1]);
      const shade = (/** @type {number} */ value) => scale.shade(scale.place(value));
      const swatch = (/** @type {string} */ background) =>
        h("i", { style: `background:${background}` });
      const bar = `linear-gradient(90deg,${[LEAST, (LEAST + 1) / 2, 1].map(shade).join()})`;
      const range = [low, high].map((gap) =>
        gap === NO_GAP ? "bits only" : format.number(gap, 2),
      );
      const ramp =
        high > low
          ? [range[0], h("i", { class: "bar", style: `background:${bar}` }), range[1]]
          : [];
      fill(
        key,
        row >= 0 && h("span", {}, h("i", { class: "ring" }), "first difference"),
        h("span", {}, swatch(shade(AGREEING)), agreeing),
        ramp.length > 0 && h("span", {}, "differs, by a gap of ", ramp),
        low === high &&
          sized.length > 0 &&
          h("span", {}, swatch(shade(place(low))), `differs: ${range[0]}`),
        gaps.includes(Infinity) &&
          h("span", {}, swatch("var(--nan)"), "different counts of NaN or Inf"),
        h("span", {}, swatch("none"), "not compared"),
      );
    },
  };
}

/** @param {number} gap @param {string} agreeing */
function inWords(gap, agreeing) {
  if (gap < 0) return gap === NOT_COMPARED ? "not compared" : agreeing;
  if (gap === Infinity) return "different counts of NaN or Inf";
  return gap === 0
    ? "differs, though no statistic moved"
    : `differs, by a gap of ${format.number(gap, 3)}`;
}
