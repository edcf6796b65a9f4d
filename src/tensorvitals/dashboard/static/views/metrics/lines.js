// One metric of several runs, as lines for `curveChart`.

import { ask } from "../../api.js";
import { zoomOf } from "../../curve/cursor.js";
import { runColor } from "../../theme.js";

/** @typedef {import("../../curve.js").Line} Line */
/** @typedef {{x: number[], y: Line["y"], raw_x?: number[], raw_y?: Line["y"]}} Answer */

/**
 * @typedef {object} Options
 * @property {import("../../curve/cursor.js").Axis} [axis]
 * @property {number} [smoothing] With it, each run also gets a faint raw line.
 * @property {string} [rank] Without it, the mean of the ranks.
 * @property {Map<string, string>} [stamps] Of each run, from the route metrics/names.
 */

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
  const [from, to] = zoomOf(axis);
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
      const line = { name: runs[index], color: runColor(runs[index]), x: [], y: [] };
      if (answer.status === "rejected") return [{ ...line, problem: answer.reason.message }];
      const { x, y, raw_x, raw_y } = answer.value;
      const raw = raw_x && raw_y ? [{ ...line, x: raw_x, y: raw_y, isFaint: true }] : [];
      return x.length ? [...raw, { ...line, x, y }] : [];
    },
  );
}
