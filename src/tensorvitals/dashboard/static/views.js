// To add a view: write views/NAME.js and its style sheet, list them here and in style.css, and give
// it routes in api/NAME.py.

/**
 * @typedef {object} View
 * @property {string} id
 * @property {string} title
 * @property {boolean} [worksOffline] It is part of the HTML report.
 * @property {boolean} [spansFolder] It needs no chosen run, and is updated as time passes.
 * @property {boolean} [offersRuns] It is updated when the folder's runs change, and given their names.
 * @property {string[]} [pausedBy] The keys of the state that stop it from following a live run.
 * @property {() => Promise<{open: Open}>} load Its code is fetched when it is first shown.
 */

/**
 * Builds a view's lasting parts, and returns the function that updates them. That is called at once,
 * and whenever the state, the theme or the chosen runs' files change, never twice at a time. `stamp`
 * differs only when the chosen runs or their files do. It may throw `Empty`, or any error, to show a
 * message in place of `root`.
 * @typedef {(root: HTMLElement) => (stamp: string, names: string[]) => Promise<void>} Open
 */

/** @type {View[]} */
export const VIEWS = [
  { id: "runs", title: "Runs", spansFolder: true, load: () => import("./views/runs.js") },
  {
    id: "overview",
    title: "Overview",
    pausedBy: ["to"],
    worksOffline: true,
    load: () => import("./views/overview.js"),
  },
  {
    id: "layers",
    title: "Layers",
    pausedBy: ["to"],
    worksOffline: true,
    load: () => import("./views/layers.js"),
  },
  {
    id: "metrics",
    title: "Metrics",
    pausedBy: ["to", "until"],
    worksOffline: true,
    load: () => import("./views/metrics.js"),
  },
  { id: "tensors", title: "Tensors", load: () => import("./views/tensors.js") },
  { id: "graph", title: "Graph", load: () => import("./views/graph.js") },
  {
    id: "compare",
    title: "Compare",
    offersRuns: true,
    pausedBy: ["to"],
    load: () => import("./views/compare.js"),
  },
  { id: "profile", title: "Profile", pausedBy: ["to"], load: () => import("./views/profile.js") },
  { id: "samples", title: "Samples", load: () => import("./views/samples.js") },
];
