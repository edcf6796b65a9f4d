// One sample: its pictures, with any explanation drawn over the first, and its other fields.

import { h, svg } from "../../dom.js";
import * as format from "../../format.js";

/**
 * @typedef {{probability: number, boxes: number[][]}} Layer
 * @typedef {{field: string, source: string, width: number, height: number}} Picture
 * @typedef {object} Row
 * @property {Picture[]} pictures
 * @property {[string, unknown][]} values
 * @property {{name: string, mode: string, layers: Layer[], reason: string?}?} explanation
 */

let masks = 0;

/**
 * @param {Row} row
 * @param {{label: string?, prediction: string?, sort: string, layer: string}} shown
 */
export function tile({ pictures, values, explanation }, { label, prediction, sort, layer }) {
  const layers = layer === "none" ? [] : (explanation?.layers ?? []);
  const drawn = layers[Number(layer)] ?? layers.at(-1);
  const byField = new Map(values);
  const isWrong = label && prediction && byField.get(label) !== byField.get(prediction);
  const facts = values
    .filter(([field]) => field !== "step" && field !== "rank")
    .map(([field, value]) =>
      h(
        "div",
        { class: field === prediction && isWrong ? "wrong" : field === sort && "sorted" },
        h("dt", {}, field),
        h("dd", {}, typeof value === "number" && value % 1 ? format.number(value) : text(value)),
      ),
    );
  const frames = pictures.map((one, at) =>
    h(
      "div",
      { class: "frame" },
      h("img", { src: one.source, alt: one.field, class: one.width < 100 && "coarse" }),
      at === 0 && drawn && overlay(one, drawn),
    ),
  );
  return h(
    "figure",
    { class: "card", title: `step ${byField.get("step")}, rank ${byField.get("rank")}` },
    frames,
    explanation && verdict(explanation, drawn),
    h("dl", {}, facts),
  );
}

/** @param {unknown} value */
function text(value) {
  return value === null ? "–" : String(value);
}

/** @param {NonNullable<Row["explanation"]>} explanation @param {Layer} [drawn] */
function verdict({ name, mode, reason }, drawn) {
  const how = mode === "remove" ? "without these" : "from these alone";
  const caption = reason ?? (drawn && `${format.number(drawn.probability, 2)} ${how}`);
  return h("figcaption", {}, h("b", {}, name), caption && ` ${caption}`);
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
