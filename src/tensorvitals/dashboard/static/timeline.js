// What every chart over steps needs to know of the chosen runs: their extent and their recoveries.

import { ask } from "./api.js";
import * as state from "./state.js";

/** @typedef {import("./curve.js").Mark & {time?: number}} Recovery `time` is in seconds. */
/** @typedef {{step: number[], time?: number[], recoveries: Recovery[]}} Timeline */

/** @type {Map<string, {key: string, timeline: Timeline}>} */
const known = new Map();

/** Called before a view is updated. @param {Record<string, {stamp: string}>} pulses */
export async function loadTimelines(pulses) {
  const axis = state.get("axis") === "time" ? "time" : "step";
  const loading = state.all("run").map(async (run) => {
    const key = JSON.stringify([pulses[run]?.stamp, axis]);
    if (known.get(run)?.key === key) return;
    known.set(run, { key, timeline: await ask("metrics/timeline", { run, axis }) });
  });
  // The view's own requests report a run that cannot be read.
  await Promise.allSettled(loading);
}

/** Each skip, restore or change of rate. By default, of the run in focus. @returns {Recovery[]} */
export function recoveries(runs = [state.run()]) {
  return runs.flatMap((run) =>
    (known.get(run)?.timeline.recoveries ?? []).map((mark) =>
      runs.length > 1 ? { ...mark, label: `${run}: ${mark.label}` } : mark,
    ),
  );
}

/**
 * Move a zoom so that it lies within the runs. One that covers them whole becomes two nulls.
 * @param {number} from @param {number} to
 * @param {string[]} runs
 * @param {import("./curve/cursor.js").Axis} axis
 * @returns {(number | null)[]}
 */
export function withinRuns(from, to, runs = [state.run()], axis = "step") {
  const ends = runs.flatMap((run) => known.get(run)?.timeline[axis] ?? []);
  if (!ends.length) return [from, to];
  const [first, last] = [Math.min(...ends), Math.max(...ends)];
  if (to - from >= last - first) return [null, null];
  const shift = Math.max(first - from, 0) + Math.min(last - to, 0);
  return [from + shift, to + shift];
}
