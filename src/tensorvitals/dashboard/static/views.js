// To add a view: write views/NAME.js and its style sheet, list them here and in style.css, and give
// it routes in api/NAME.py.

/**
 * @typedef {object} View
 * @property {string} id
 * @property {string} title
 * @property {boolean} [worksOffline] It is part of the HTML report.
 * @property {boolean} [spansFolder] It needs no chosen run, and is updated as time passes.
 * @property {() => Promise<{open: Open}>} load Its code is fetched when it is first shown.
 */

/**
 * Builds a view's lasting parts, and returns the function that updates them. That is called at once,
 * and whenever the state, the theme or the chosen runs' files change, never twice at a time. `stamp`
 * differs only when the chosen runs or their files do. It may throw `Empty`, or any error, to show a
 * message in place of `root`.
 * @typedef {(root: HTMLElement) => (stamp: string) => Promise<void>} Open
 */

/** @type {View[]} */
export const VIEWS = [
  { id: "runs", title: "Runs", spansFolder: true, load: () => import("./views/runs.js") },
  {
    id: "overview",
    title: "Overview",
    worksOffline: true,
    load: () => import("./views/overview.js"),
  },
  { id: "layers", title: "Layers", worksOffline: true, load: () => import("./views/layers.js") },
  { id: "metrics", title: "Metrics", worksOffline: true, load: () => import("./views/metrics.js") },
  { id: "tensors", title: "Tensors", load: () => import("./views/tensors.js") },
  { id: "graph", title: "Graph", load: () => import("./views/graph.js") },
  { id: "compare", title: "Compare", load: () => import("./views/compare.js") },
  { id: "profile", title: "Profile", load: () => import("./views/profile.js") },
  { id: "samples", title: "Samples", load: () => import("./views/samples.js") },
];
