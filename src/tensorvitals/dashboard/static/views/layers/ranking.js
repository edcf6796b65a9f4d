// The table that ranks layers by a statistic, over the zoom or at one step.

import { asker, isOffline } from "../../api.js";
import { choice } from "../../controls.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { INF, NAN } from "../../heatmap.js";
import * as state from "../../state.js";
import { samplingText } from "./map.js";
import { isProbe, namer, subjectOf } from "./signals.js";

/** @typedef {[value: format.Float, steps: [number, number] | null]} Extreme */
/** @typedef {{name: string, slot: number, least: Extreme, greatest: Extreme, flags: number}} Entry */
/**
 * @typedef {object} Shown
 * @property {string} signal
 * @property {string} statistic
 * @property {state.Values} scope
 * @property {import("./panel.js").About} about
 * @property {(name: string) => boolean} isWanted
 */

const MOST_ROWS = 200;

export function rankingTable() {
  const [order, over] = [choice("Order", "order"), choice("Over", "over")];
  /** @type {HTMLInputElement} */
  const input = h("input", {
    type: "number",
    min: 0,
    placeholder: "last",
    "aria-label": "Step",
    onchange: () => state.set({ step: input.value || null }),
  });
  const stepControl = h("label", { class: "control" }, "Step", input);
  const [caption, head, body, more] = [h("p"), h("thead"), h("tbody"), h("p", { class: "faint" })];
  const table = h("table", { "aria-label": "Sorted layers" }, head, body);
  const ask = asker("layers/ranking");

  /** @param {state.Values} scope */
  function sync({ from, to }) {
    const whole = from === null && to === null ? "all steps" : "the zoom";
    over.element.hidden = isOffline;
    const isAtStep =
      over.sync([
        ["zoom", whole],
        ["step", "one step"],
      ]) === "step" && !isOffline;
    stepControl.hidden = !isAtStep;
    const given = state.number("step");
    if (document.activeElement !== input) input.value = String(given ?? "");
    const isLeast = order.sync(["greatest", "least"]) === "least";
    return { isAtStep, isLeast, step: given === null ? null : Math.round(given) };
  }

  return {
    controls: h("span", { class: "group" }, order.element, over.element, stepControl),
    element: h("div", { class: "ranking" }, caption, h("div", { class: "scrolls" }, table, more)),
    sync,
    /** @param {import("./cells.js").Answer} map @param {Shown} shown @param {string} stamp */
    async draw(map, { signal, statistic, scope, about, isWanted }, stamp) {
      const { isAtStep, isLeast, step } = sync(scope);
      // Without a step it is the last of the zoom. One that was asked for may lie outside it.
      const near =
        isAtStep &&
        (step === null ? { near: Number.MAX_SAFE_INTEGER } : { from: null, to: null, near: step });
      /** @type {Entry[]} */
      const entries = await ask({ ...scope, ...near, signal, statistic }, stamp);
      const end = isLeast ? "least" : "greatest";
      // A layer with no finite value comes first in both orders.
      const key = (/** @type {Entry} */ { [end]: [value, steps] }) =>
        steps ? Number(value) * (isLeast ? 1 : -1) : -Number.MAX_VALUE;
      const ranked = entries.filter(({ name }) => isWanted(name)).sort((a, b) => key(a) - key(b));

      const subject = subjectOf(signal, statistic);
      const read = entries.find((entry) => entry[end][1])?.[end][1];
      const when = isAtStep ? read : map.span;
      const isUnread = isAtStep && read && step !== null && (step < read[0] || step > read[1]);
      const ranks = about.ranks.length > 1 && scope.rank === null ? ", on any rank" : "";
      const note = isUnread
        ? `Step ${format.count(step)} was not read. This is the nearest that was.`
        : samplingText(map.sampling);
      fill(
        caption,
        h("b", {}, `The ${end} ${subject}${when ? ` in ${format.steps(...when)}` : ""}${ranks}`),
        h("span", { class: "faint" }, note),
      );
      const number = { class: "number" };
      const titles = [h("th", number, "#"), h("th", {}, "layer"), h("th", {}, "type")];
      fill(head, h("tr", {}, titles, h("th", number, subject), h("th", {}, "at")));
      const [nameOf, types] = [namer(signal, map.rows), new Map(about.types)];
      const rows = ranked.slice(0, MOST_ROWS).map((entry, index) => {
        const { name, slot, flags } = entry;
        const [value, steps] = entry[end];
        const text = nameOf(name, slot);
        const place = { layer: name, slot: slot || isProbe(signal) ? slot : null, scroll: null };
        const href = state.link(isAtStep ? place : { ...place, step: steps?.[0] });
        const isOpen = name === state.get("layer") && slot === (state.number("slot") ?? 0);
        return h(
          "tr",
          { "aria-current": isOpen && "true" },
          h("td", { class: "number faint" }, index + 1),
          h(
            "td",
            { class: "name" },
            h("a", { href, "data-key": text }, text),
            (flags & NAN) > 0 && h("span", { class: "badge error" }, "holds NaN"),
            (flags & INF) > 0 && h("span", { class: "badge warning" }, "holds Inf"),
          ),
          h("td", { class: "faint" }, typeOf(name, signal, types)),
          h("td", number, format.number(steps && value)),
          h("td", { class: "faint" }, steps && stepsText(...steps)),
        );
      });
      fill(body, rows);
      const left = ranked.length - rows.length;
      fill(more, left > 0 && `and ${format.count(left)} more, which the filter can find`);
    },
  };
}

/**
 * Return a module's type. A weight or a buffer has that of the module that owns it.
 * @param {string} name @param {string} signal @param {Map<string, string>} types
 */
function typeOf(name, signal, types) {
  const owner = name.split(".").slice(0, -1).join(".");
  // A probe may give its value any name, so one with no dot need not be the model's own tensor.
  const isOwned = isProbe(signal) ? owner !== "" : !/^(in|out)put/.test(signal);
  return types.get(name) ?? (isOwned ? types.get(owner) : undefined);
}

/** @param {number} first @param {number} last */
function stepsText(first, last) {
  return `${format.steps(first, last)}${last > first ? ", merged" : ""}`;
}
