// To add a view: write views/NAME.js and its style sheet, list them here and in style.css, and give
// it routes in api/NAME.py.

import { compare } from "./views/compare.js";
import { graph } from "./views/graph.js";
import { layers } from "./views/layers.js";
import { metrics } from "./views/metrics.js";
import { overview } from "./views/overview.js";
import { runs } from "./views/runs.js";
import { tensors } from "./views/tensors.js";

/**
 * @typedef {object} View
 * @property {string} id
 * @property {string} title
 * @property {boolean} [worksOffline] It is part of the HTML report.
 * @property {boolean} [spansFolder] It needs no chosen run, and is updated as time passes.
 * @property {(root: HTMLElement) => (stamp: string) => Promise<void>} open Builds the lasting
 *   parts, and returns the function that updates them. That is called at once, and whenever the
 *   state, the theme or the chosen runs' files change, never twice at a time. `stamp` differs only
 *   when the chosen runs or their files do. It may throw `Empty`, or any error, to show a message in
 *   place of `root`.
 */

/** @type {View[]} */
export const VIEWS = [runs, overview, layers, metrics, tensors, graph, compare];
