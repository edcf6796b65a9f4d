// One sample: its pictures, with any explanation drawn over the first, and its other fields.

import { h, svg } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";

/**
 * @typedef {{probability: number, boxes: number[][]}} Layer
 * @typedef {{field: string, source: string, width: number, height: number}} Picture
 * @typedef {object} Row
 * @property {Picture[]} pictures
 * @property {[string, unknown][]} values
 * @property {string?} wrong The prediction's field, if it differs from the label.
 * @property {{name: string, mode: string, layers: Layer[], reason: string?}?} explanation
 */

let masks = 0;

/** @param {Row} row @param {number} position Among all pages. @param {{sort: string, layer: string}} shown */
export function tile(row, position, { sort, layer }) {
  const { pictures, explanation } = row;
  const layers = layer === "none" ? [] : (explanation?.layers ?? []);
  const drawn = layers[Number(layer)] ?? layers.at(-1);
  const link = {
    class: "open",
    href: state.link({ "samples.open": position }),
    "aria-label": `Open sample ${position + 1}`,
    "data-key": `sample ${position}`,
  };
  return h(
    "figure",
    { class: "card" },
    pictures.map((one, at) => frame(one, at ? undefined : drawn)),
    explanation && verdict(explanation, drawn),
    facts(row, sort, ["step", "rank"]),
    h("a", link),
  );
}

/** @param {Picture} picture @param {Layer} [layer] */
export function frame(picture, layer) {
  const { source, field, width } = picture;
  const image = h("img", { src: source, alt: field, class: width < 100 && "coarse" });
  return h("div", { class: "frame" }, image, layer && overlay(picture, layer));
}

/** @param {Row} row @param {string} sort @param {string[]} without */
export function facts({ values, wrong }, sort, without) {
  const lines = values
    .filter(([field]) => !without.includes(field))
    .map(([field, value]) =>
      h(
        "div",
        { class: field === wrong ? "wrong" : field === sort && "sorted" },
        h("dt", {}, field),
        h("dd", {}, typeof value === "number" && value % 1 ? format.number(value) : text(value)),
      ),
    );
  return h("dl", {}, lines);
}

/** @param {unknown} value */
function text(value) {
  return value === null ? "–" : String(value);
}

/** @param {NonNullable<Row["explanation"]>} explanation @param {Layer} [drawn] */
export function verdict({ name, mode, reason }, drawn) {
  const how = mode === "remove" ? "without these" : "from these alone";
  const caption = reason ?? (drawn && `probability ${format.number(drawn.probability, 2)} ${how}`);
  const label = /^\d+$/.test(name) ? `class ${name}` : name;
  return h("figcaption", {}, h("b", {}, label), caption && `: ${caption}`);
}

/** All but the boxes is dimmed. @param {Picture} picture @param {Layer} layer */
function overlay({ width, height }, { boxes }) {
  const id = `boxes-${masks++}`;
  const rectangles = () =>
    boxes.map(([x, y, width, height]) => svg("rect", { x, y, width, height }));
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${boxes.length} boxes` },
    svg("mask", { id }, svg("rect", { width, height, fill: "white" }), rectangles()),
    svg("rect", { width, height, class: "veil", mask: `url(#${id})` }),
    svg("g", { class: "boxes" }, rectangles()),
  );
}
