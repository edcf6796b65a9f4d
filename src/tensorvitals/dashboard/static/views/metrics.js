// Everything that the chosen runs logged, in folding sections.

import { Empty, isOffline } from "../api.js";
import { choice, search, toggle } from "../controls.js";
import { HELP, resetZoom, zoomOf } from "../curve/cursor.js";
import { fill, h, notice } from "../dom.js";
import * as format from "../format.js";
import * as state from "../state.js";
import { isDark, runStyle, swatch } from "../theme.js";
import { board } from "./metrics/board.js";
import { readCatalog, readMarks } from "./metrics/catalog.js";

const SMOOTHINGS = [0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999];

/** @param {HTMLElement} root */
export function open(root) {
  const [tools, cards] = [toolbar(), board()];
  const problems = h("div", { class: "problems" });
  root.append(tools.element, problems, cards.element);
  /** @type {{key: string, catalog: import("./metrics/catalog.js").Catalog} | undefined} */
  let known;
  /** @type {import("./metrics/catalog.js").RunMark[]} */
  let marks = [];
  let marksKey = "";

  return async (/** @type {string} */ stamp) => {
    const key = JSON.stringify([stamp, state.get("rank")]);
    if (known?.key !== key) known = { key, catalog: await readCatalog(state.all("run")) };
    const { catalog } = known;
    const { matches, ...settings } = tools.sync(catalog);
    problems.hidden = !catalog.problems.length;
    fill(
      problems,
      catalog.problems.map((problem) => notice(new Error(problem))),
    );
    if (!catalog.entries.length && problems.hidden) {
      throw new Empty("No metric has been logged.");
    }
    const entries = catalog.entries.filter((entry) => matches(entry.name));
    if (catalog.entries.length && !entries.length) {
      throw new Empty(`None of the ${catalog.entries.length} names matches the filter.`);
    }
    const show = () => cards.show(entries, { ...settings, catalog, marks, isDark: isDark() });
    await show();
    // Fetched last: the rules must first run on an imported log, which can take seconds.
    if (marksKey !== stamp) {
      [marks, marksKey] = [await readMarks(catalog.runs), stamp];
      await show();
    }
  };
}

function toolbar() {
  const filter = search("Filter", "metric");
  const log = toggle("Log scale", "metric_log");
  const [along, ranks, smoothing] = [choice("Axis", "axis"), choice("Rank", "rank"), smoother()];
  /** @type {import("../curve/cursor.js").Axis} */
  let axis = "step";
  const reset = h("button", { type: "button", class: "push", onclick: () => resetZoom(axis) });
  const hint = h("span", { class: "push faint", title: HELP }, "Drag across a chart to zoom");
  const controls = [filter, smoothing, log, along, ranks].map((control) => control.element);
  const legend = h("div", { class: "curve-notes run-legend" });
  return {
    element: h("div", { class: "toolbar" }, controls, hint, reset, legend),
    /** @param {import("./metrics/catalog.js").Catalog} catalog */
    sync(catalog) {
      legend.hidden = catalog.runs.length < 2;
      fill(
        legend,
        catalog.runs.map((run) => h("span", {}, swatch(runStyle(run)), run)),
      );
      smoothing.element.hidden = isOffline;
      along.element.hidden = isOffline || !catalog.hasTimes;
      ranks.element.hidden = isOffline || catalog.ranks.length < 2;
      axis = along.sync(along.element.hidden ? [] : ["step", "time"]) === "time" ? "time" : "step";
      const rank = ranks.sync(
        ranks.element.hidden ? [] : [["", "mean"], ...catalog.ranks.map(String)],
      );
      const zoom = zoomOf(axis);
      hint.hidden = zoom.some((end) => end !== null);
      reset.hidden = !hint.hidden;
      const ends = zoom.map((end) => (end === null ? "…" : format.count(end))).join("–");
      fill(reset, `Reset zoom (${axis === "step" ? `steps ${ends}` : `${ends} s`})`);
      const chosen = { axis, rank: rank || undefined, smoothing: isOffline ? 0 : smoothing.sync() };
      return { ...chosen, zoom, log: log.sync(), matches: filter.sync() };
    },
  };
}

function smoother() {
  const text = h("output");
  /** @type {HTMLInputElement} */
  const input = h("input", {
    type: "range",
    max: SMOOTHINGS.length - 1,
    "aria-label": "Smoothing",
    oninput: () => state.set({ smoothing: SMOOTHINGS[input.valueAsNumber] || null }),
  });
  return {
    element: h("label", { class: "control smoothing" }, "Smoothing", input, text),
    sync() {
      const weight = Math.min(Math.max(state.number("smoothing") ?? 0, 0), 0.99999);
      input.value = String(SMOOTHINGS.findLastIndex((one) => one <= weight));
      text.value = input.ariaValueText = String(weight || "off");
      return weight;
    },
  };
}
