// The laid-out graph as SVG.

import { svg } from "../../dom.js";
import * as state from "../../state.js";
import { layOut, TITLE_HEIGHT } from "./layout.js";

/** @typedef {import("./tree.js").Part} Part */
/** @typedef {import("./tree.js").Tree} Tree */

const [PADDING, TOGGLE, LONGEST] = [10, 20, 36];
const ruler = /** @type {CanvasRenderingContext2D} */ (
  document.createElement("canvas").getContext("2d")
);

/** @param {Tree} tree @param {number} scale */
export function drawing(tree, scale) {
  const open = tree.open();
  const shown = (/** @type {string | null} */ name) => name && tree.shownFor(name, open);
  const [culprit, chosen] = [shown(tree.culprit), shown(tree.boxOf(tree.chosen()?.name ?? null))];
  ruler.font = `500 12px ${getComputedStyle(document.body).fontFamily}`;

  /** @param {Part} part */
  function words(part) {
    const inside = part.name.slice(part.parent ? part.parent.length + 1 : 0);
    const name =
      part.kind === "op" && tree.outline.imported ? (inside.split("/").at(-1) ?? "") : inside;
    const mark = part.name === tree.culprit ? "▲ culprit" : "▲ culprit inside";
    const type = part.kind === "module" ? part.op : "";
    return [name, type, part.name === culprit ? mark : ""].map(clipped);
  }

  /** @param {Part} part */
  function widthOf(part) {
    const widths = words(part).map((text) => (text ? ruler.measureText(text).width + 6 : 0));
    return (
      widths.reduce((a, b) => a + b) + 2 * PADDING - 6 + TOGGLE * +tree.children.has(part.name)
    );
  }

  /** @param {import("./layout.js").Box} box @returns {SVGElement[]} */
  function contents({ boxes = [], wires }) {
    return [...wires.map(wire), ...boxes.map(node)];
  }

  /** @param {import("./layout.js").Wire} wire */
  function wire({ from, points, ends, goesBack }) {
    const steps = points.slice(1).map(([x, y], at) => {
      const [x0, y0] = points[at];
      if (goesBack) return `L${x} ${y}`;
      return `C${x0} ${(y0 + y) / 2} ${x} ${(y0 + y) / 2} ${x} ${y}`;
    });
    const isReached = tree.downstream.has(from) || (from === culprit && tree.downstream.size > 0);
    return svg("path", {
      class: classes({
        wire: true,
        downstream: isReached,
        chosen: from === chosen,
        back: goesBack,
      }),
      d: `M${points[0].join(" ")}${steps.join("")}`,
      "marker-end": ends && "url(#graph-arrow)",
    });
  }

  /** @param {import("./layout.js").Box} box */
  function node(box) {
    const { part, width, height } = box;
    const [isOpen, folds] = [Boolean(box.boxes), tree.children.has(part.name)];
    const [name, type, mark] = words(part);
    const head = isOpen ? TITLE_HEIGHT : height;
    const marks = {
      open: isOpen,
      folds,
      culprit: part.name === culprit,
      downstream: tree.downstream.has(part.name),
      chosen: part.name === chosen,
    };
    const said = [
      part.name,
      part.op,
      mark && "the culprit",
      marks.downstream && "after the culprit",
    ];
    const choose = () => state.set(tree.choosing(part));
    const toggle = (/** @type {Event} */ event) => {
      event.stopPropagation();
      if (folds) tree.setOpen(part.name, !isOpen);
    };
    /** @param {KeyboardEvent} event */
    function onkeydown(event) {
      if (event.key === "Enter") choose();
      else if (event.key === " " || event.key === (isOpen ? "ArrowLeft" : "ArrowRight"))
        toggle(event);
      else return;
      event.preventDefault();
    }
    const handle = svg(
      "g",
      {
        class: "handle",
        role: "button",
        tabindex: -1,
        "data-key": part.name,
        "aria-label": said.filter(Boolean).join(", "),
        "aria-expanded": folds && String(isOpen),
        onclick: choose,
        onkeydown,
      },
      svg("title", {}, [part.name, part.source].filter(Boolean).join("\n")),
      svg("rect", { width, height: head, rx: part.kind === "op" ? 10 : 5 }),
      svg(
        "text",
        { x: PADDING + (folds ? TOGGLE : 0), y: head / 2 },
        name,
        type && svg("tspan", { class: "type", dx: 6 }, type),
        mark && svg("tspan", { class: "blame", dx: 6 }, mark),
      ),
      folds &&
        svg(
          "g",
          { class: "toggle", onclick: toggle },
          svg("rect", { x: 4, y: 3, width: TOGGLE, height: TOGGLE, rx: 4 }),
          svg("path", { d: `M9.5 13h9${isOpen ? "" : "M14 8.5v9"}` }),
        ),
    );
    return svg(
      "g",
      { class: `node ${part.kind} ${classes(marks)}`, transform: `translate(${box.x} ${box.y})` },
      isOpen && svg("rect", { class: "frame", width, height, rx: 5 }),
      handle,
      contents(box),
    );
  }

  const root = layOut(tree, open, widthOf);
  const arrow = svg(
    "marker",
    { id: "graph-arrow", markerUnits: "userSpaceOnUse", orient: "auto", overflow: "visible" },
    svg("path", { d: "M0 0L-5 -3V3z" }),
  );
  const picture = svg(
    "svg",
    {
      class: tree.outline.basis,
      role: "group",
      "aria-label": "The model. Up and down move, Enter chooses, and Space folds.",
      viewBox: `0 0 ${root.width} ${root.height}`,
      width: root.width * scale,
      height: root.height * scale,
    },
    svg("defs", {}, arrow),
    contents(root),
  );
  const entry = picture.querySelector(".chosen > .handle") ?? picture.querySelector(".handle");
  entry?.setAttribute("tabindex", "0");
  return picture;
}

/** @param {Record<string, boolean | undefined>} marks */
function classes(marks) {
  return Object.keys(marks)
    .filter((name) => marks[name])
    .join(" ");
}

/** @param {string} text */
function clipped(text) {
  return text.length > LONGEST ? `${text.slice(0, LONGEST - 1)}…` : text;
}
