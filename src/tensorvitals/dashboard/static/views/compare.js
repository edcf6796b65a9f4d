// Why the first two chosen runs differ.

import { asker, Empty } from "../api.js";
import { choice, setOptions, unzoom } from "../controls.js";
import { zoomOf } from "../curve/cursor.js";
import { curveChart } from "../curve.js";
import { fill, h } from "../dom.js";
import * as state from "../state.js";
import { runStyle } from "../theme.js";
import { gapMap } from "./compare/map.js";
import { sections, verdict } from "./compare/tables.js";

/** @typedef {import("./compare/tables.js").Diff} Diff */

const CURVE_WIDTH = 500;

/** @type {import("../views.js").Open} */
export function open(root) {
  const pickers = [runPicker("A", 0), runPicker("B", 1)];
  const tolerances = [tolerance("rtol"), tolerance("atol")];
  const swap = h(
    "button",
    { onclick: () => state.set({ run: withRun(0, state.all("run")[1]) }) },
    "Swap",
  );
  const [signal, metric] = [choice("Signal", "compare.signal"), choice("Metric", "compare.metric")];
  const [answer, rest] = [h("section", { class: "card verdict" }), h("div", { class: "rest" })];
  const [map, curve] = [gapMap(), curveChart()];
  const mapCard = card("Where they differ", signal.element, map.element);
  const curveCard = card("Both runs", metric.element, curve.element);
  const zoom = unzoom();
  const tools = [
    pickers[0].element,
    swap,
    pickers[1].element,
    ...[...tolerances, zoom].map((one) => one.element),
  ];
  root.append(
    h("div", { class: "toolbar" }, tools),
    answer,
    h("div", { class: "charts" }, mapCard, curveCard),
    rest,
  );
  const [askDiff, askMap] = ["compare/diff", "compare/map"].map(asker);
  const [askNames, askSeries] = ["metrics/names", "metrics/series"].map((route) => [
    asker(route),
    asker(route),
  ]);

  /** @param {string} stamp @param {string[]} runs @param {Diff} diff */
  async function drawCurves(stamp, runs, { first }) {
    /** @type {{names: string[], losses: string[]}[]} */
    const [ours, theirs] = await Promise.all(
      runs.map((run, side) => askNames[side]({ run }, stamp)),
    );
    const shared = ours.names.filter((name) => theirs.names.includes(name));
    const losses = shared.filter((name) => ours.losses.includes(name));
    const name = metric.sync(shared, losses.find((one) => one === "loss") ?? losses[0]);
    curveCard.hidden = !shared.length;
    if (!shared.length) return;
    const asked = {
      name,
      width: CURVE_WIDTH,
      from: state.number("from"),
      to: state.number("to"),
    };
    const lines = runs.map(async (run, side) => {
      /** @type {import("../curve.js").Line} */
      const { x, y } = await askSeries[side]({ run, ...asked }, stamp);
      return { x, y, name: `${"AB"[side]}: ${run}`, ...runStyle(run) };
    });
    const marks = first ? [{ step: first.step, label: "First difference", severity: "error" }] : [];
    await curve.draw(await Promise.all(lines), { marks, height: 270 });
  }

  return async (stamp, names) => {
    const [a, b] = pickers.map((picker) => picker.sync(names));
    const [rtol, atol] = tolerances.map((one) => one.sync());
    zoom.sync();
    swap.disabled = !b;
    if (!b && names.length < 2)
      throw new Empty("A comparison takes two runs, and this folder has only one.");
    if (!b)
      throw new Empty(
        "Choose a run B, to see the first step and layer in which it differs from A.",
      );
    /** @type {Diff} */
    const diff = await askDiff({ a, b, rtol, atol }, stamp);
    fill(answer, verdict(diff));
    fill(rest, sections(diff));
    const usual = [diff.first?.signal, "output"].find((one) => one && diff.signals.includes(one));
    const shown = signal.sync(diff.signals, usual);
    mapCard.hidden = !shown;
    await drawCurves(stamp, [a, b], diff);
    if (!shown) return;
    const [from, to] = zoomOf("step");
    /** @type {import("./compare/map.js").Gaps} */
    const gaps = await askMap({ a, b, rtol, atol, signal: shown, from, to }, stamp);
    map.draw(gaps, diff.first, !diff.rtol && !diff.atol);
  };
}

/** @param {string} title @param {HTMLElement} control @param {HTMLElement} chart */
function card(title, control, chart) {
  return h(
    "section",
    { class: "card" },
    h("div", { class: "top" }, h("h2", {}, title), control),
    chart,
  );
}

/** The chosen runs with this one at `place`. One that was chosen trades places. @param {number} place @param {string} name */
function withRun(place, name) {
  const runs = state.all("run");
  const other = runs.indexOf(name);
  if (other >= 0) runs[other] = runs[place];
  runs[place] = name;
  return runs.filter(Boolean);
}

/** @param {string} letter @param {number} place */
function runPicker(letter, place) {
  /** @returns {void} */
  const onchange = () => state.set({ run: withRun(place, select.value) }, { push: true });
  const select = h("select", { "aria-label": `Run ${letter}`, onchange });
  return {
    element: h("label", { class: "control" }, letter, select),
    /** @param {string[]} names */
    sync(names) {
      const [a, b] = state.all("run");
      const run = [a, b][place] ?? "";
      const offered = [...new Set([run, ...names])].filter(
        (name) => name && (b || name !== a || !place),
      );
      const pairs = offered.map((name) => [name, name]);
      setOptions(select, run ? pairs : [["", "Choose a run"], ...pairs], run);
      return run;
    },
  };
}

/** The server validates the input. @param {string} name */
function tolerance(name) {
  /** @returns {void} */
  const onchange = () => state.set({ [name]: input.value.trim() || null });
  const input = h("input", {
    type: "text",
    inputmode: "decimal",
    placeholder: "exact",
    size: 6,
    onchange,
  });
  return {
    element: h("label", { class: "control" }, name, input),
    sync() {
      if (document.activeElement !== input) input.value = state.get(name) ?? "";
      return state.get(name);
    },
  };
}
