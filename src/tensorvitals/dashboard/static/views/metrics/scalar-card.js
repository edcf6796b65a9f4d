// The chart of one metric.

import { isOffline, url } from "../../api.js";
import { zoomOf } from "../../curve/cursor.js";
import { curveChart } from "../../curve.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { recoveries } from "../../timeline.js";
import { metricLines } from "./lines.js";

/** @returns {import("./board.js").Content} */
export function scalarCard() {
  const chart = curveChart();
  const last = h("span", { class: "last", title: "The last raw value" });
  const csv = h("a", { download: true, hidden: isOffline, title: "Every raw value" }, "CSV");
  /** @type {import("../../curve.js").Line[]} */
  let lines = [];
  let [fetched, drawn] = ["", ""];
  return {
    body: chart.element,
    tools: h("span", { class: "tools" }, last, csv),
    async draw({ name, isLoss, runs: holders }, settings, height) {
      const { catalog, axis, rank, smoothing, zoom, log, isDark } = settings;
      const { stamps } = catalog;
      const [runs, width] = [[...holders.keys()], chart.element.clientWidth];
      const wanted = JSON.stringify([[...stamps], width, axis, rank, smoothing, zoom, isDark]);
      if (fetched !== wanted) {
        lines = await metricLines(runs, name, width, { axis, zoom, rank, smoothing, stamps });
        fetched = wanted;
      }
      const marks = (isLoss && axis === "step" ? [...catalog.rewinds, ...settings.marks] : [])
        .filter((mark) => runs.includes(mark.run))
        .map((mark) => (runs.length > 1 ? { ...mark, label: `${mark.run}: ${mark.label}` } : mark));
      const look = JSON.stringify([wanted, marks, recoveries(runs), zoomOf(axis), log, height]);
      if (drawn === look) return;
      await chart.draw(lines, { log, marks, onPickMark, height, axis, legend: false });
      drawn = look;
      csv.href = url("metrics/csv", { run: runs, name });
      const isWhole = zoom.every((end) => end === null) && catalog.runs.length === 1;
      last.textContent = isWhole ? format.number((lines[0]?.raw ?? lines[0]?.y)?.at(-1)) : "";
    },
  };
}

/** @param {import("./catalog.js").RunMark} mark */
function onPickMark({ run, step }) {
  const others = state.all("run").filter((other) => other !== run);
  state.set({ view: "overview", run: [run, ...others], step }, { push: true });
}
