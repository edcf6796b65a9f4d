// One metric of several runs, as lines for `curveChart`.

import { ask, isOffline } from "../../api.js";
import { zoomOf } from "../../curve/cursor.js";
import { runStyle } from "../../theme.js";

/** @typedef {import("../../curve.js").Line} Line */
/** @typedef {{x: number[], y: Line["y"], raw?: Line["y"], not_positive?: number, mean_of?: number}} Answer */

/**
 * @typedef {object} Options
 * @property {import("../../curve/cursor.js").Axis} [axis]
 * @property {(number | null)[]} [zoom] By default, the state's.
 * @property {number} [smoothing]
 * @property {string} [rank] Without it, the mean of the ranks.
 * @property {Map<string, string>} [stamps] Of each run, from the route metrics/names.
 */

// Counters that are read every few seconds.
const RATE = /^system\/.*(cpu.percent|_per_second)$/;

/**
 * Return a line for each run that has values within the zoom. One that cannot be read gets an empty
 * line that says why, unless none can be.
 * @param {string[]} runs
 * @param {string} name
 * @param {number} width In pixels.
 * @param {Options} [options]
 * @returns {Promise<Line[]>}
 */
export async function metricLines(runs, name, width, options = {}) {
  const { axis = "step", smoothing, rank, stamps } = options;
  const [from, to] = options.zoom ?? zoomOf(axis);
  const asked = { name, width: Math.round(width) || null, from, to, axis, smoothing, rank };
  /** @type {PromiseSettledResult<Answer>[]} */
  const answers = await Promise.allSettled(
    runs.map((run) => ask("metrics/series", { run, stamp: stamps?.get(run), ...asked })),
  );
  const failures = answers.filter((answer) => answer.status === "rejected");
  if (failures.length && failures.length === runs.length) throw failures[0].reason;
  return answers.flatMap(
    /** @returns {Line[]} */ (answer, index) => {
      /** @type {Line} */
      const line = { name: runs[index], ...runStyle(runs[index]), x: [], y: [] };
      if (answer.status === "rejected") return [{ ...line, problem: answer.reason.message }];
      const { x, y, raw, not_positive = 0, mean_of } = answer.value;
      if (!x.length && rank && (from ?? to) === null) {
        return [{ ...line, problem: `no values from rank ${rank}` }];
      }
      // The HTML report has only the whole run's count.
      const notPositive = isOffline && (from ?? to) !== null ? undefined : not_positive;
      const means = [RATE.test(name) && "since the last sample", mean_of && `of ${mean_of} ranks`];
      const note = means.some(Boolean) ? `mean ${means.filter(Boolean).join(", ")}` : undefined;
      return x.length ? [{ ...line, x, y, raw, notPositive, note }] : [];
    },
  );
}
