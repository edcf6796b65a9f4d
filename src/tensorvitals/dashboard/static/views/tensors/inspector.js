// The chosen tensor: what it is, its statistics, and a plane of it.

import { ask } from "../../api.js";
import { fill, h, notice } from "../../dom.js";
import * as format from "../../format.js";
import { heatMap } from "../../heatmap.js";
import * as state from "../../state.js";
import { formOf, kindOf } from "./list.js";
import { mapOptions, valueTable } from "./picture.js";
import { goTo, hasIndex, sliceControls, sliceOf, windowAsked, zoomed } from "./slice.js";

/** @typedef {import("./list.js").Tensor} Tensor */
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
  /** @type {{key: string, about: About} | undefined} */
  let loaded;

  /** Return why there is no picture, if there is none.
   * @param {string} stamp @param {Tensor} tensor @param {number} step @param {number} rank
   */
  async function show(stamp, tensor, step, rank) {
    const { name, signal, slot, call, mode } = tensor;
    const asked = { run: state.run(), name, signal, slot, call, mode, step, rank };
    const key = JSON.stringify([stamp, asked]);
    if (loaded?.key !== key) loaded = { key, about: await ask("tensors/about", asked) };
    const { shape, summary } = loaded.about;
    fill(head, heading(tensor, loaded.about));
    if (!summary || !shape) return `It was listed, but not saved: ${tensor.missing}`;
    if (!summary.count) return "It is empty.";
    if (summary.places.nan && !hasIndex()) goTo(summary.places.nan);
    const slice = sliceOf(shape);
    const { rows, columns, at } = slice;
    /** @type {import("./picture.js").Plane} */
    const plane = await ask("tensors/plane", {
      ...asked,
      rows,
      columns,
      at: at.join(),
      ...windowAsked(),
    });
    body.hidden = false;
    controls.draw(slice);
    map.draw(mapOptions(plane, slice, tensor.dtype?.startsWith("complex") ? "magnitude" : "value"));
    fill(moves, movesFor(plane, slice, summary.places));
    fill(numbers, valueTable(plane, slice));
  }

  return {
    element: h("section", { class: "card inspector" }, head, message, body),
    /** @param {string} stamp @param {Tensor | undefined} tensor @param {number} step @param {number} rank */
    async draw(stamp, tensor, step, rank) {
      if (!tensor) fill(head);
      const layer = state.get("layer");
      const absent =
        layer === null
          ? "No tensor matches."
          : `Step ${step} has nothing saved of ${format.layer(layer)}.`;
      // One damaged tensor leaves the list working.
      const reason = tensor
        ? await show(stamp, tensor, step, rank).catch((error) => {
            fill(head, title(tensor));
            return error;
          })
        : absent;
      body.hidden = Boolean(reason);
      fill(message, reason && notice(reason));
    },
  };
}

/** @param {Tensor} tensor */
function title(tensor) {
  const form = h("code", { class: "faint" }, formOf(tensor));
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

/** @param {Tensor} tensor @param {About} about */
function heading(tensor, { node, summary }) {
  const href = node && state.link({ view: "graph", layer: node.name, "graph.node": null });
  const figures = Object.entries(FIGURES).map(([key, label]) => {
    const value = summary?.[key];
    const isCount = key.endsWith("s");
    const shown = h("dd", {}, isCount ? format.count(value) : format.number(value));
    return h("div", { class: isCount && value ? key : null }, h("dt", {}, label), shown);
  });
  return [
    title(tensor),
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
