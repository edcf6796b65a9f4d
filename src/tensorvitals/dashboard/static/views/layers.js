// Layers, in the order of execution, against steps. Beside the keys that views share, it uses
// `statistic`, `colour`, `mode`, `layers` (the filter), `levels`, `fold` and `unfold`.

import { asker, Empty, isOffline } from "../api.js";
import { choice, search, unzoom } from "../controls.js";
import { fill, h, withCode } from "../dom.js";
import * as format from "../format.js";
import { heatMap } from "../heatmap.js";
import * as state from "../state.js";
import { isSize, STATISTICS, unpacked } from "./layers/cells.js";
import { mapOptions } from "./layers/map.js";
import { layerPanel } from "./layers/panel.js";
import { fittingLevels, levelsOf, linesOf, pathOf, treeOf } from "./layers/tree.js";

/** @typedef {import("./layers/cells.js").Answer} Answer */
/** @typedef {import("./layers/panel.js").About} About */

// In the order of the menu. The signals of a run's probes follow them.
const BUILT_IN = [
  ...["output", "output_grad", "weight", "weight_grad", "update"],
  ...["input", "input_grad", "buffer", "attribute"],
];
const BELOW_THE_ROWS = 66; // pixels, for the axis, the legend and the card's padding
const MOST_GAPS = 50;

/** @param {HTMLElement} root */
export function open(root) {
  const controls = {
    signal: choice("Signal", "signal"),
    statistic: choice("Statistic", "statistic"),
    colour: choice("Colour", "colour"),
    mode: choice("Mode", "mode"),
    rank: choice("Rank", "rank"),
    levels: choice("Levels", "levels", { fold: null, unfold: null }),
    filter: search("Filter layers", "layers"),
    zoom: unzoom(),
  };
  const [heat, panel] = [heatMap(), layerPanel()];
  const card = h("div", { class: "card map" }, heat.element);
  const gaps = h("details", { class: "gaps", hidden: true });
  const parts = Object.values(controls).map((control) => control.element);
  root.append(
    h("div", { class: "toolbar" }, parts),
    h("div", { class: "sides" }, card, panel.element),
    gaps,
  );
  const [askAbout, askMap] = [asker("layers/about"), asker("layers/map")];
  /** @type {WeakMap<Answer, import("./layers/cells.js").LayerMap>} */
  const maps = new WeakMap();
  /** @type {string | null} The layer that the view has already gone to. */
  let reached = null;

  /** @param {About} about */
  function syncScope({ ranks }) {
    const each = isOffline ? [] : ranks.map(String);
    controls.rank.element.hidden = each.length < 2;
    const rank = controls.rank.sync([["", "all"], ...each]);
    const [from, to] = ["from", "to"].map((key) => (isOffline ? null : state.number(key)));
    if (!isOffline) controls.zoom.sync();
    return {
      run: state.run(),
      mode: !isOffline && state.get("mode") === "eval" ? "eval" : "train",
      rank: rank ? Number(rank) : null,
      from: from === null ? null : Math.floor(from),
      to: to === null ? null : Math.ceil(to),
    };
  }

  /** @param {string} signal */
  function syncStatistic(signal) {
    const offered = STATISTICS.slice(signal === "update" ? 0 : 1);
    controls.statistic.element.hidden = isOffline;
    return controls.statistic.sync(isOffline ? offered.slice(0, 1) : offered);
  }

  return async (/** @type {string} */ stamp) => {
    /** @type {About} */
    const about = await askAbout({ run: state.run() }, stamp);
    const scope = syncScope(about);
    const known = [...new Set([...BUILT_IN, ...about.signals])];
    const signal = known.find((one) => one === state.get("signal")) ?? known[0];
    const isProbe = !BUILT_IN.includes(signal);
    const statistic = syncStatistic(signal);
    const isWanted = controls.filter.sync();
    const layer = state.get("layer");
    /** @type {Answer} */
    const answer = await askMap({ ...scope, signal, statistic }, stamp);
    // The state changed meanwhile, and another update follows.
    if (layer !== state.get("layer")) return;

    const signals = known.filter((one) => one in answer.names);
    const isBare = !signals.length && !answer.modes.length && controls.zoom.element.hidden;
    /** @type {HTMLElement} */ (root.firstElementChild).hidden = isBare && scope.rank === null;
    controls.signal.sync(known.filter((one) => one === signal || signals.includes(one)));
    const modes = isOffline ? ["train"] : [...new Set(["train", ...answer.modes, scope.mode])];
    controls.mode.element.hidden = modes.length < 2;
    controls.mode.sync(modes);
    // A probe's heads or experts are in one unit, and are best compared with each other.
    const usualColour = isSize(statistic) && !isProbe ? "relative" : "absolute";
    const isRelative = controls.colour.sync(["relative", "absolute"], usualColour) === "relative";

    const isArriving = layer !== null && layer !== reached;
    const better = betterSignal(answer, signals, signal, isArriving ? layer : null);
    if (better) return state.set({ signal: better });
    if (isArriving) {
      state.set({ fold: state.all("fold").filter((one) => !layer.startsWith(`${one}.`)) });
    }
    reached = layer;

    const tree = treeOf(answer.rows, isWanted);
    const depths = Array.from({ length: Math.max(levelsOf(tree), 1) }, (_, at) => `${at + 1}`);
    const usual = state.get("layers") ? depths.length : fittingLevels(tree);
    const lines = linesOf(tree, Number(controls.levels.sync(depths, `${usual}`)));
    if (!answer.first.length) {
      const hint = scope.mode === "train" && modes.includes("eval") ? " Try the mode eval." : "";
      throw new Empty(whyEmpty(about, signal, scope, signals.length > 0) + hint);
    }
    if (!lines.length) throw new Empty("No layer's name matches the filter.");

    const map = maps.get(answer) ?? unpacked(answer, statistic);
    maps.set(answer, map);
    drawGaps(gaps, about, signal);
    panel.element.hidden = layer === null;
    const findings = about.findings.filter((one) => [null, one.rank].includes(scope.rank));
    const height = (card.parentElement?.clientHeight ?? 0) - BELOW_THE_ROWS;
    const types = new Map(about.types);
    const options = mapOptions(map, lines, { signal, isRelative, findings, types, height });
    heat.draw(options);
    if (isArriving && options.selected?.row !== undefined) heat.reveal(options.selected.row);
    if (isArriving) panel.element.scrollTop = 0;
    if (layer !== null) await panel.draw(layer, signal, scope, about, stamp);
  };
}

/**
 * Return another signal if a layer that a link names lacks this one, or if none was chosen and the
 * run lacks the usual one.
 * @param {Answer} answer
 * @param {string[]} signals
 * @param {string} signal
 * @param {string | null} layer
 */
function betterSignal({ names }, signals, signal, layer) {
  const isIts = (/** @type {string} */ name) => pathOf(name).includes(layer ?? name);
  const held = signals.filter((one) => names[one].some(isIts));
  const isFree = layer !== null || state.get("signal") === null;
  return isFree && !held.includes(signal) ? held[0] : undefined;
}

/** @param {About} about @param {string} signal @param {state.Values} scope @param {boolean} hasOthers */
function whyEmpty({ gaps, imported_from, types }, signal, { mode, from, to }, hasOthers) {
  const isZoomed = from !== null || to !== null;
  if (!hasOthers && (imported_from ? !isZoomed : !types.length && !isZoomed)) {
    const cause = imported_from ? `A log in the ${imported_from} format has` : "This run has";
    return `${cause} no layers. \`vitals.watch(model, optimizer)\` records them.`;
  }
  const general = gaps.filter((gap) => gap.name === "" && gap.signal === signal);
  const where = `${mode === "eval" ? " in eval mode" : ""}${isZoomed ? " in these steps" : ""}`;
  return `No ${signal} was recorded${where}${general.map((gap) => `: ${gap.reason}`).join("")}.`;
}

/** @param {HTMLDetailsElement} element @param {About} about @param {string} signal */
function drawGaps(element, about, signal) {
  const gaps = about.gaps.filter((gap) => [null, signal].includes(gap.signal));
  const more = gaps.length - MOST_GAPS;
  element.hidden = !gaps.length;
  fill(
    element,
    h(
      "summary",
      { "data-key": "gaps" },
      `${format.counted(gaps.length, "gap")} in what was recorded`,
    ),
    gaps
      .slice(0, MOST_GAPS)
      .map((gap) => h("p", {}, h("b", {}, format.layer(gap.name)), ": ", withCode(gap.reason))),
    more > 0 && h("p", {}, withCode(`and ${more} more, which \`recording.coverage\` lists`)),
  );
}
