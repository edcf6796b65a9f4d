// Pieces that the Profile view's cards are made of.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { palette } from "../../theme.js";

/** @typedef {import("../../dom.js").Child} Child */

const PARTS = ["forward", "data", "tail", "optimizer", "backward", "other"]; // the palette's order
/** A step's parts take the colours of two that only a deep profile has. @type {Record<string, string>} */
const ALIKE = { rollout: "optimizer", between: "other" };

/** @param {string} part */
export function partColor(part) {
  return palette()[Math.max(PARTS.indexOf(ALIKE[part] ?? part), 0)];
}

/** @param {number} seconds */
export function duration(seconds) {
  return seconds >= 1 ? `${format.number(seconds, 3)} s` : `${format.number(seconds * 1e3, 3)} ms`;
}

/** @param {number} fraction */
export function percent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

/** Times end to end, on a scale whose whole width is `most`. @param {Record<string, number>} parts @param {number} most */
export function bar(parts, most) {
  const labels = Object.entries(parts).map(([part, seconds]) => `${part} ${duration(seconds)}`);
  const pieces = Object.entries(parts).map(([part, seconds], at) => {
    const style = `width:${(100 * seconds) / (most || 1)}%;background:${partColor(part)}`;
    return h("i", { style, title: labels[at] });
  });
  return h("div", { class: "bar", role: "img", "aria-label": labels.join(", ") }, pieces);
}

/** @param {string} part */
export function keyed(part) {
  return [h("i", { class: "dot", style: `background:${partColor(part)}` }), ` ${part}`];
}

/**
 * The first column and the bars are on the left, and the rest are numbers.
 * @param {(Child | Child[])[]} headings
 * @param {(Child | Child[])[][]} rows
 */
export function table(headings, rows) {
  /** @param {"th" | "td"} tag @param {(Child | Child[])[]} cells */
  const row = (tag, cells) =>
    h(
      "tr",
      {},
      cells.map((cell, at) => h(tag, { class: at > 0 && "number" }, cell)),
    );
  const body = rows.map((cells) => row("td", cells));
  return h("table", {}, h("thead", {}, row("th", headings)), h("tbody", {}, body));
}

/** @param {string} title @param {(Child | Child[])[]} content */
export function card(title, ...content) {
  return h("section", { class: "card" }, h("h2", {}, title), ...content);
}
