// The chosen tensor: what it is, its statistics, and a plane of it.

import { asker } from "../../api.js";
import { fill, h, notice } from "../../dom.js";
import * as format from "../../format.js";
import { heatMap } from "../../heatmap.js";
import * as state from "../../state.js";
import { isDark } from "../../theme.js";
import { formOf, kindOf } from "./list.js";
import { mapOptions, valueTable } from "./picture.js";
import { goTo, hasIndex, sliceControls, sliceOf, windowAsked, zoomed } from "./slice.js";

/** @typedef {import("./list.js").Tensor} Tensor */
/** @typedef {{run: string, step: number, rank: number}} Source */
/**
 * @typedef {object} About
 * @property {number[] | null} shape
 * @property {Record<string, number | null> & {places: Record<string, number[]>} | null} summary
 * @property {{name: string, op: string, source: string | null} | null} node
 */

const JUMPS = { nan: "First NaN", inf: "First Inf", max: "Largest", min: "Smallest" };
const FIGURES = {
  min: "min",
  max: "max",
  mean: "mean",
  std: "std",
  zeros: "zeros",
  nans: "NaN",
  infs: "Inf",
};

export function inspector() {
  const [head, message] = [h("div", { class: "head" }), h("div")];
  const [controls, map] = [sliceControls(), heatMap()];
  const [moves, numbers] = [h("div", { class: "moves" }), h("div", { class: "scrolls" })];
  const body = h("div", { class: "body" }, controls.element, map.element, moves, numbers);
  const [askAbout, askPlane] = ["tensors/about", "tensors/plane"].map(asker);
  let drawn = "";

  /**
   * Return why there is no picture, if there is none. The title changes together with the picture.
   * @param {string} stamp @param {Tensor} tensor @param {Source} source
   */
  async function show(stamp, tensor, source) {
    const { name, signal, slot, call, mode } = tensor;
    const asked = { ...source, name, signal, slot, call, mode };
    /** @type {About} */
    const about = await askAbout(asked, stamp);
    const { shape, summary } = about;
    if (!summary?.count || !shape) {
      fill(head, heading(tensor, source, about));
      return summary && shape ? "It is empty." : `It was listed, but not saved: ${tensor.missing}`;
    }
    if (summary.places.nan && !hasIndex()) goTo(summary.places.nan);
    const slice = sliceOf(shape);
    const { rows, columns, at } = slice;
    const part = { ...asked, rows, columns, at: at.join(), ...windowAsked() };
    /** @type {import("./picture.js").Plane} */
    const plane = await askPlane(part, stamp);
    // A live run's new steps change nothing here, and a redraw would lose a selection or a click.
    const wanted = JSON.stringify([part, about, plane.table, location.hash, isDark()]);
    if (drawn === wanted && !body.hidden) return;
    drawn = wanted;
    body.hidden = false;
    fill(head, heading(tensor, source, about));
    controls.draw(slice);
    map.draw(mapOptions(plane, slice, tensor.dtype?.startsWith("complex") ? "magnitude" : "value"));
    fill(moves, movesFor(plane, slice, summary.places));
    fill(numbers, valueTable(plane, slice));
  }

  return {
    element: h("section", { class: "card inspector" }, head, message, body),
    /** @param {string} stamp @param {Tensor | undefined} tensor @param {Source} source */
    async draw(stamp, tensor, source) {
      if (!tensor) fill(head);
      const layer = state.get("layer");
      const absent =
        layer === null
          ? "No tensor matches."
          : `Step ${source.step} has nothing saved of ${format.layer(layer)}.`;
      // One damaged tensor leaves the list working.
      const reason = tensor
        ? await show(stamp, tensor, source).catch((error) => {
            fill(head, title(tensor, source));
            return error;
          })
        : absent;
      body.hidden = Boolean(reason);
      fill(message, reason && notice(reason));
    },
  };
}

/** @param {Tensor} tensor @param {Source} source */
function title(tensor, { step }) {
  const form = h("code", { class: "faint" }, `${formOf(tensor)}, ${format.steps(step, step)}`);
  return h(
    "h2",
    {},
    format.layer(tensor.name),
    " ",
    h("span", { class: "badge" }, kindOf(tensor)),
    " ",
    form,
  );
}

/** @param {Tensor} tensor @param {Source} source @param {About} about */
function heading(tensor, source, { node, summary }) {
  const href = node && state.link({ view: "graph", layer: node.name, "graph.node": null });
  const figures = Object.entries(FIGURES).map(([key, label]) => {
    const value = summary?.[key];
    const isCount = key.endsWith("s");
    const shown = h("dd", {}, isCount ? format.count(value) : format.number(value));
    return h("div", { class: isCount && value ? key : null }, h("dt", {}, label), shown);
  });
  return [
    title(tensor, source),
    node &&
      h(
        "p",
        { class: "faint" },
        h("a", { href }, `${node.op} in the graph`),
        " ",
        node.source && h("code", {}, node.source),
      ),
    summary && h("dl", { "aria-label": "Statistics of the whole tensor" }, figures),
  ];
}

/** @param {import("./picture.js").Plane} plane @param {import("./slice.js").Slice} slice @param {Record<string, number[]>} places */
function movesFor({ window, block }, slice, places) {
  /** @param {string} label @param {number[]} at @param {number[] | null} next */
  const button = (label, at, next) =>
    h("button", { "data-key": label, onclick: () => goTo(at, next) }, label);
  const jumps = Object.entries(JUMPS).filter(([key]) => key in places);
  const isShrunk = block[0] * block[1] > 1;
  return [
    ...jumps.map(([key, label]) =>
      button(label, places[key], zoomed(slice, places[key], window, 0)),
    ),
    h(
      "span",
      { class: "faint push" },
      isShrunk && `Each cell shows the most extreme of ${block.join(" × ")} values.`,
    ),
    button("Zoom in", slice.at, zoomed(slice, slice.at, window, 1)),
    button("Zoom out", slice.at, zoomed(slice, slice.at, window, -1)),
    button("Show all", slice.at, null),
  ];
}
