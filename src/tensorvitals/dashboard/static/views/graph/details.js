// The details beside the drawing: the alarm, and the chosen node.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { inLayers } from "../layers/place.js";

/** @typedef {import("./tree.js").Tree} Tree */

const MOST_NEIGHBOURS = 40;

/** @param {Tree} tree */
export function alarmCard(tree) {
  const { alarm, culprit } = tree.outline;
  if (!alarm) return null;
  const part = culprit ? tree.parts.get(culprit) : undefined;
  return h(
    "section",
    { class: "card alarm" },
    h("h2", {}, alarm.message.split("\n")[0]),
    h("dl", {}, [
      ...fact("Culprit", part ? linkTo(tree, part.name) : "It names no part of this drawing."),
      ...fact("Op", alarm.op),
      ...fact("Source", alarm.source && sourceLine(alarm.source)),
    ]),
  );
}

/** @param {Tree} tree */
export function nodeCard(tree) {
  const part = tree.chosen();
  if (!part)
    return h("p", { class: "card faint" }, "Choose a node to see what it is connected to.");
  const isTraced = tree.outline.basis === "trace";
  const layer = tree.layerOf(part);
  const saved = [part.name, layer].find((name) => tree.outline.saved.includes(name));
  /** @param {string[]} names */
  const list = (names) =>
    names.length > 0 &&
    h(
      "div",
      { class: "names" },
      names.slice(0, MOST_NEIGHBOURS).map((name) => linkTo(tree, name)),
      names.length > MOST_NEIGHBOURS && `and ${format.count(names.length - MOST_NEIGHBOURS)} more`,
    );
  const tensors = { view: "tensors", layer: saved, "tensors.filter": null, "tensors.only": null };
  return h(
    "section",
    { class: "card node" },
    h("h2", {}, format.layer(part.name)),
    h("dl", {}, [
      ...fact(part.kind === "module" ? "Type" : "Op", part.op),
      ...fact("Source", part.source && sourceLine(part.source)),
      ...fact(isTraced ? "Inputs" : "Previous", list(part.inputs)),
      ...fact(isTraced ? "Consumers" : "Next", list(part.consumers)),
    ]),
    h(
      "p",
      { class: "links" },
      part.kind !== "scope" &&
        h("a", { class: "button", href: state.link(inLayers({ layer })) }, "Open in Layers"),
      saved !== undefined &&
        h(
          "a",
          { class: "button", href: state.link(tensors) },
          saved === part.name ? "Its tensors" : "Its layer's tensors",
        ),
    ),
  );
}

/** @param {Tree} tree @param {string} name */
function linkTo(tree, name) {
  const part = tree.parts.get(name);
  return h(
    "a",
    { href: part && state.link(tree.choosing(part)), "data-key": name },
    format.layer(name),
  );
}

/** Show the file and line, with the full path as the tooltip. @param {string} source */
function sourceLine(source) {
  return h("code", { title: source }, source.split("/").at(-1));
}

/** @param {string} term @param {import("../../dom.js").Child} value */
function fact(term, value) {
  return value ? [h("dt", {}, term), h("dd", {}, value)] : [];
}
