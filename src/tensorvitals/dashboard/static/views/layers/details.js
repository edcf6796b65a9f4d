// One tensor's histograms and unit activity over time.

import { fill, h, notice } from "../../dom.js";
import * as format from "../../format.js";
import { heatMap } from "../../heatmap.js";

/** @typedef {format.Float[][]} Grid */
/** @typedef {{steps: number[], lower: number[], upper: number[], shares: Grid}} Histograms */
/** @typedef {{steps: number[], count: number, silent: number[], active: Grid, abs_mean: Grid}} Units */
/** @typedef {{rank: number, histograms: Histograms | null, units: Units | null}} Details */

const LABEL_WIDTH = 56;
const FAINTEST = 0.002; // the smallest fraction of a histogram that is coloured

export function detailMaps() {
  const [values, units] = [heatMap(), heatMap()];
  const [valuesTitle, unitsTitle, absent] = [h("h3"), h("h3"), h("div")];
  const sections = [
    h("section", { class: "histograms" }, valuesTitle, values.element),
    h("section", { class: "units" }, unitsTitle, units.element),
  ];
  return {
    element: h("div", { class: "stack" }, sections, absent),
    /** @param {Details} details @param {string} subject */
    draw(details, subject) {
      sections[0].hidden = !details.histograms;
      sections[1].hidden = !details.units;
      const isEmpty = !details.histograms && !details.units;
      fill(absent, isEmpty && notice(`No histogram of ${subject} was taken.`));
      if (details.histograms) {
        fill(valuesTitle, "Histograms ", h("span", { class: "faint" }, subject));
        values.draw(histogramMap(details.histograms));
      }
      if (details.units) {
        const { count, silent, steps } = details.units;
        const note = `${silent.at(-1)} of ${format.count(count)} silent at step ${steps.at(-1)}`;
        fill(unitsTitle, "Units ", h("span", { class: "faint" }, note));
        units.draw(unitMap(details.units));
      }
    },
  };
}

/** @param {Histograms} histograms @returns {import("../../heatmap.js").Options} */
function histogramMap({ steps, lower, upper, shares }) {
  return {
    ...framed(shares, steps, 3.5),
    title: "fraction of non-zero values",
    scale: "log",
    domain: [FAINTEST, Math.max(...shares.flat().map(Number))],
    label: (row) => format.number(row ? upper[row] : lower[row], 2),
    describe: (row, column) => {
      const range = `${format.number(lower[row], 3)} to ${format.number(upper[row], 3)}`;
      return `${range}\nstep ${steps[column]}: ${format.number(100 * Number(shares[row][column]), 3)}%`;
    },
  };
}

/** @param {Units} units @returns {import("../../heatmap.js").Options} */
function unitMap({ steps, count, silent, active, abs_mean: sizes }) {
  // After most layers no value is exactly zero, and then only magnitudes distinguish units.
  const isSparse = active.flat().some((fraction) => Number(fraction) < 0.9);
  const grid = isSparse ? active : sizes;
  const what = isSparse ? "lowest fraction of the time active" : "mean magnitude";
  const place = (/** @type {number} */ row) => Math.floor((row * count) / grid.length);
  return {
    ...framed(grid, steps, Math.min(Math.floor(120 / grid.length), 14)),
    ...(isSparse ? { domain: [0, 1] } : { scale: "log" }),
    title: what,
    label: (row) => `#${place(row) + 1}`,
    describe: (row, column) =>
      [
        `units ranked ${place(row) + 1} to ${place(row + 1)} by their last activity`,
        `step ${steps[column]}: ${what} ${format.number(grid[row][column], 3)}`,
        `${silent[column]} of ${count} silent`,
      ].join("\n"),
  };
}

/** @param {Grid} grid @param {number[]} steps @param {number} rowHeight */
function framed(grid, steps, rowHeight) {
  const values = grid.flat().map(Number);
  const shape = { rows: grid.length, columns: steps.length };
  return { ...shape, values, first: steps, rowHeight, labelWidth: LABEL_WIDTH };
}
