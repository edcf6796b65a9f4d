// Layers, in the order of execution, against steps, or ranked in a table. Beside the keys that views
// share, it uses `show`, `statistic`, `mode`, `slot` and `layers` (the filter); for the map `colour`,
// `member`, `levels`, `fold`, `unfold` and `scroll`; and for the table `order` and `over`.
//
// Each key of a link is obeyed. One with a `layer` and no `scroll` also goes to that layer.

import { asker, Empty, isOffline } from "../api.js";
import { choice, search, unzoom } from "../controls.js";
import { fill, h, withCode } from "../dom.js";
import * as format from "../format.js";
import { heatMap } from "../heatmap.js";
import * as state from "../state.js";
import { FOLDED, unpacked } from "./layers/cells.js";
import { mapOptions } from "./layers/map.js";
import { layerPanel, ranksNote } from "./layers/panel.js";
import { rankingTable } from "./layers/ranking.js";
import { BUILT_IN, isSize, statisticsOf, usualMember, withSlots } from "./layers/signals.js";
import { fittingLevels, levelsOf, linesOf, pathOf, treeOf } from "./layers/tree.js";

/** @typedef {import("./layers/cells.js").Answer} Answer */
/** @typedef {import("./layers/cells.js").LayerMap} LayerMap */
/** @typedef {import("./layers/panel.js").About} About */
/** @typedef {import("./layers/tree.js").Node[]} Tree */

const BELOW_THE_ROWS = 66; // pixels, for the axis, the legend and the card's padding
const MOST_GAPS = 50;

/** @param {HTMLElement} root */
export function open(root) {
  const controls = {
    show: choice("Show", "show"),
    signal: choice("Signal", "signal"),
    statistic: choice("Statistic", "statistic"),
    mode: choice("Mode", "mode"),
    rank: choice("Rank", "rank"),
    colour: choice("Colour", "colour"),
    levels: choice("Levels", "levels", { fold: null, unfold: null }),
    folded: choice("Folded", "member"),
    filter: search("Filter layers", "layers"),
    zoom: unzoom(),
  };
  const [heat, table, panel] = [heatMap(), rankingTable(), layerPanel()];
  const card = h("div", { class: "card map" }, heat.element, table.element);
  const gaps = h("details", { class: "gaps", hidden: true });
  /** @type {HTMLElement[]} */
  const parts = Object.values(controls).map((control) => control.element);
  parts.splice(-2, 0, table.controls);
  root.append(
    h("div", { class: "toolbar" }, parts),
    h("div", { class: "sides" }, card, panel.element),
    gaps,
  );
  const [askAbout, askMap] = [asker("layers/about"), asker("layers/map")];
  /** @type {WeakMap<Answer, LayerMap>} */
  const maps = new WeakMap();
  /** @type {number | null} The `scroll` that the map already has. */
  let scrolled = null;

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
    const offered = statisticsOf(signal);
    controls.statistic.element.hidden = isOffline;
    return controls.statistic.sync(isOffline ? offered.slice(0, 1) : offered);
  }

  /** Show the controls of the map or those of the table, and return whether it is the table. @param {state.Values} scope */
  function syncShown(scope) {
    const isTable = controls.show.sync(["map", "table"]) === "table";
    for (const part of [heat, controls.colour, controls.levels, controls.folded]) {
      part.element.hidden = isTable;
    }
    table.element.hidden = table.controls.hidden = !isTable;
    table.sync(scope);
    if (isTable) scrolled = null;
    return isTable;
  }

  /** @param {number} row */
  function onScroll(row) {
    scrolled = row;
    state.set({ scroll: row });
  }

  /** @param {LayerMap} map @param {Tree} tree @param {About} about @param {number | null} rank */
  function drawMap(map, tree, about, rank) {
    const usualColour = isSize(map.statistic) && map.columns > 1 ? "relative" : "absolute";
    const isRelative = controls.colour.sync(["relative", "absolute"], usualColour) === "relative";
    const depths = Array.from({ length: Math.max(levelsOf(tree), 1) }, (_, at) => `${at + 1}`);
    const usual = state.get("layers") ? depths.length : fittingLevels(tree);
    const lines = linesOf(tree, Number(controls.levels.sync(depths, `${usual}`)));
    const folded = controls.folded.sync(FOLDED, usualMember(map.signal));

    const findings = about.findings.filter((one) => [null, one.rank].includes(rank));
    const height = (card.parentElement?.clientHeight ?? 0) - BELOW_THE_ROWS;
    const types = new Map(about.types);
    const ranks = ranksNote(about, rank);
    const options = mapOptions(map, lines, { folded, isRelative, findings, types, height, ranks });
    heat.draw({ ...options, onScroll });
    const scroll = state.number("scroll");
    if (scroll === null && state.get("layer") !== null) {
      heat.reveal(options.selected?.row ?? 0);
      return onScroll(heat.topRow());
    }
    if (scroll !== scrolled) heat.scrollTo(scroll ?? 0);
    scrolled = scroll;
  }

  return async (/** @type {string} */ stamp) => {
    /** @type {About} */
    const about = await askAbout({ run: state.run() }, stamp);
    const scope = syncScope(about);
    const known = [...new Set([...BUILT_IN, ...about.signals])];
    const signal = known.find((one) => one === state.get("signal")) ?? known[0];
    const isTable = syncShown(scope);
    const statistic = syncStatistic(signal);
    const isWanted = controls.filter.sync();
    const [layer, address] = [state.get("layer"), state.link({})];
    /** @type {Answer} */
    const answer = await askMap({ ...scope, signal, statistic }, stamp);
    // The state changed meanwhile, and another update follows.
    if (address !== state.link({})) return;

    const signals = known.filter((one) => one in answer.names);
    const isBare = !signals.length && !answer.modes.length && controls.zoom.element.hidden;
    /** @type {HTMLElement} */ (root.firstElementChild).hidden = isBare && scope.rank === null;
    controls.signal.sync(known.filter((one) => one === signal || signals.includes(one)));
    const modes = isOffline ? ["train"] : [...new Set(["train", ...answer.modes, scope.mode])];
    controls.mode.element.hidden = modes.length < 2;
    controls.mode.sync(modes);

    const sought = state.get("scroll") === null ? layer : null;
    const better = betterSignal(answer, signals, signal, sought);
    if (better) return state.set({ signal: better });
    state.set({ seek: null, ...(sought !== null && unfolding(answer, signal, sought)) });
    if (!answer.first.length) {
      const hint = scope.mode === "train" && modes.includes("eval") ? " Try the mode eval." : "";
      throw new Empty(whyEmpty(about, signal, scope, signals.length > 0) + hint);
    }
    const tree = treeOf(signal, answer.rows, isWanted);
    if (!tree.length) throw new Empty("No layer's name matches the filter.");

    drawGaps(gaps, about, signal);
    panel.element.hidden = layer === null;
    if (isTable) await table.draw(answer, { signal, statistic, scope, about, isWanted }, stamp);
    else {
      const map = maps.get(answer) ?? unpacked(answer, signal, statistic);
      maps.set(answer, map);
      drawMap(map, tree, about, scope.rank);
    }
    if (layer !== null) await panel.draw(layer, signal, scope, about, stamp);
  };
}

/**
 * Return another signal if the layer or the run lacks this one, unless the user chose it.
 * @param {Answer} answer
 * @param {string[]} signals
 * @param {string} signal
 * @param {string | null} layer
 */
function betterSignal({ names }, signals, signal, layer) {
  const isIts = (/** @type {string} */ name) => pathOf(name).includes(layer ?? name);
  const held = signals.filter((one) => names[one].some(isIts));
  const isFree = state.get("seek") !== null || state.get("signal") !== signal;
  return isFree && !held.includes(signal) ? held[0] : undefined;
}

/**
 * Return the state that opens the modules above a layer, and its heads or experts.
 * @param {Answer} answer @param {string} signal @param {string} layer
 */
function unfolding({ rows }, signal, layer) {
  if (state.get("levels") !== null) return {};
  const slotted = [...withSlots(signal, rows)].find((name) => pathOf(name).includes(layer));
  const path = slotted === undefined ? pathOf(layer).slice(0, -1) : pathOf(slotted);
  const wanted = path.filter((name) => !state.all("fold").includes(name));
  return { unfold: [...new Set([...state.all("unfold"), ...wanted])] };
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
  const reasons = general.map((gap) => `: ${gap.reason}`).join("");
  const hint = isZoomed && !reasons ? " It may have been read only in others." : "";
  return `No ${signal} was recorded${where}${reasons}.${hint}`;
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
