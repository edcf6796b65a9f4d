// The model's graph, with the culprit marked.

import { ask, Empty } from "../api.js";
import { choice } from "../controls.js";
import { fill, h, withCode } from "../dom.js";
import * as state from "../state.js";
import { alarmCard, nodeCard } from "./graph/details.js";
import { drawing } from "./graph/drawing.js";
import { Tree } from "./graph/tree.js";

const TRACE = "For the real graph, log `vitals.Graph(model, x)`, or watch with `dump=0`.";
const CAPTIONS = {
  trace:
    "The flow of data in one forward. Parameters are not drawn: they are among a node's inputs.",
  ran: `No traced graph: these are the modules in the order they ran, not the flow of data. ${TRACE}`,
  defined: `No traced graph, and no outputs recorded: these are the modules as defined. ${TRACE}`,
};
const ZOOMS = ["25", "50", "75", "100", "150"];

/** @type {import("../views.js").Open} */
export function open(root) {
  const zoom = choice("Zoom", "graph.zoom");
  const refold = () => state.set({ "graph.open": null, "graph.shut": null });
  const caption = h("p", { class: "faint caption" });
  const canvas = h("div", { class: "card canvas", onkeydown: moveFocus });
  const key = h("p", { class: "key faint" });
  const side = h("aside", { class: "stack" });
  const tools = [zoom.element, h("button", { onclick: refold }, "Reset folding")];
  const bar = h("div", { class: "bar" }, caption, tools);
  root.append(bar, h("div", { class: "panes" }, h("div", { class: "picture" }, canvas, key), side));
  panByDragging(canvas);

  /** @type {{stamp: string, tree: Tree} | undefined} */
  let loaded;
  let lookedAt = "";
  let drawn = "";
  return async (stamp) => {
    if (loaded?.stamp !== stamp) {
      loaded = { stamp, tree: new Tree(await ask("graph/parts", { run: state.run() })) };
    }
    const { tree } = loaded;
    const { basis, imported, parts } = tree.outline;
    if (!tree.children.has("")) throw new Empty(absence(imported, parts.length > 0));
    // New steps rarely change the graph, and a redraw would close the tooltip under the pointer.
    const wanted = JSON.stringify([tree.outline, state.link({})]);
    if (wanted === drawn) return;
    drawn = wanted;
    const percent = zoom.sync(
      ZOOMS.map((one) => [one, `${one}%`]),
      "100",
    );
    fill(caption, withCode(CAPTIONS[basis]));
    keepingPlace(canvas, () => fill(canvas, drawing(tree, Number(percent) / 100)));
    const after = basis === "trace" ? "downstream of it" : "ran after it";
    fill(
      key,
      tree.culprit && h("span", { class: "culprit" }, "culprit"),
      tree.downstream.size > 0 && h("span", { class: "downstream" }, after),
    );
    fill(side, alarmCard(tree), nodeCard(tree));
    const target = JSON.stringify([state.run(), basis, percent, tree.chosen()?.name]);
    if (target !== lookedAt) reveal(canvas);
    lookedAt = target;
  };
}

/** @param {boolean} isImported @param {boolean} hasModel */
function absence(isImported, hasModel) {
  if (isImported) {
    return "This log has no graph to draw. Of other tools' files, only a MindSpore dump with its `graphs/*.ir` files has one.";
  }
  const reason = hasModel
    ? "This model has no watched modules inside it."
    : "This run watched no model.";
  return `${reason} ${TRACE}`;
}

/** Scroll to the chosen node, unless it is in sight. @param {HTMLElement} canvas */
function reveal(canvas) {
  const node = canvas.querySelector(".chosen > .handle")?.getBoundingClientRect();
  const frame = canvas.getBoundingClientRect();
  if (!node) return canvas.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
  const isBeside = node.right < frame.left || node.left > frame.right;
  if (!isBeside && node.top > frame.top && node.bottom < frame.bottom - 60) return;
  const across = (node.left + node.right - frame.left - frame.right) / 2;
  canvas.scrollBy(across, node.top - frame.top - frame.height / 3);
}

/** A node that folds stays under the pointer. @param {HTMLElement} canvas @param {() => void} redraw */
function keepingPlace(canvas, redraw) {
  const focused = () => canvas.querySelector(".handle:focus")?.getBoundingClientRect();
  const [before, left, top] = [focused(), canvas.scrollLeft, canvas.scrollTop];
  redraw();
  canvas.scrollTo(left, top);
  const after = focused();
  if (before && after) canvas.scrollBy(after.left - before.left, after.top - before.top);
}

/** @param {KeyboardEvent & {currentTarget: Element, target: Element}} event */
function moveFocus(event) {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const handles = [...event.currentTarget.querySelectorAll(".handle")];
  const next = step && handles[handles.indexOf(event.target) + step];
  if (!(next instanceof SVGElement)) return;
  event.preventDefault();
  next.focus();
}

/** @param {HTMLElement} canvas */
function panByDragging(canvas) {
  canvas.addEventListener("pointerdown", ({ target, pointerId, pointerType, offsetX }) => {
    const isOnNode = target instanceof Element && target.closest(".handle");
    const isOnScrollBar = target === canvas && offsetX > canvas.clientWidth;
    if (pointerType === "mouse" && !isOnNode && !isOnScrollBar) canvas.setPointerCapture(pointerId);
  });
  canvas.addEventListener("pointermove", ({ pointerId, movementX, movementY }) => {
    if (canvas.hasPointerCapture(pointerId)) canvas.scrollBy(-movementX, -movementY);
  });
}
