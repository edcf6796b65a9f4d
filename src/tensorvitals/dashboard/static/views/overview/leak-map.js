// A leak as a map: how far each input moves each output, and where it must not.

import { fill, h, svg } from "../../dom.js";
import * as format from "../../format.js";

/** @typedef {import("./types.js").LeakMap} LeakMap */
/** @typedef {{row: number, column: number}} Cell */

const SIDE = 300;
const MARGIN = { left: 44, top: 4, right: 10, bottom: 34 };
const POOLED_HEIGHT = 28;
const DECADES = 3; // of movement, from the palest cell to the strongest
const MOST_TICKS = 8;
const VERDICTS = { allowed: "", leak: " It must not.", exempt: " It has no target, so it may." };
const KEY = {
  allowed: "moves",
  forbidden: "must not",
  leak: "leak",
  exempt: "sees the future, but has no target",
  unmeasured: "not measured",
};
/** @type {Record<string, number[]>} */
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** @param {LeakMap} map */
export function leakMap(map) {
  if (map.reason) return h("p", { class: "faint" }, `There is no map, since ${map.reason}.`);
  const { edges, moved, forbidden, unit } = map;
  const columns = moved.length;
  const rows = Math.max(...forbidden.map((flags) => flags.length));
  const isPooled = rows < columns;
  const width = SIDE / columns;
  const height = isPooled ? POOLED_HEIGHT : width;
  const bottom = rows * height;

  /** @param {Cell} cell */
  const movementAt = ({ row, column }) => moved[column]?.[row] ?? null;
  /** @param {Cell} cell */
  const isForbidden = ({ row, column }) => forbidden[column]?.[row] === "1";
  const isJudged = Array.from({ length: rows }, (_, row) => forbidden.some((f) => f[row] === "1"));
  /** An output with no target may see the future, as in a prefix LM. @param {Cell} cell */
  const isExempt = ({ row, column }) =>
    map.kind === "future_leak" && !isPooled && row < column && !isJudged[row];
  /** @param {Cell} cell */
  const shade = (cell) => (isForbidden(cell) ? "leak" : isExempt(cell) ? "exempt" : "allowed");
  /** @param {Cell} cell */
  const size = (cell) => Number(movementAt(cell));
  /** @param {Cell} cell */
  const box = ({ row, column }) => ({ x: column * width, y: row * height, width, height });
  /** @param {number} index */
  const group = (index) =>
    edges[index + 1] - edges[index] > 1
      ? `${unit}s ${edges[index]}–${edges[index + 1] - 1}`
      : `${unit} ${edges[index]}`;

  const cells = moved.flatMap((_, column) =>
    Array.from({ length: rows }, (_, row) => ({ row, column })),
  );
  const moving = cells.filter((cell) => size(cell) > 0);
  const leaks = moving.filter(isForbidden);
  const largest = Math.max(...moving.map(size));
  const worst = leaks.reduce((a, b) => (size(b) > size(a) ? b : a), leaks[0] ?? cells[0]);
  /** A leak is never pale, however small. @param {Cell} cell */
  const opacity = (cell) => {
    const strength = Math.max(1 + Math.log10(size(cell) / largest) / DECADES, 0);
    const least = { leak: 0.7, exempt: 0.6, allowed: 0.08 }[shade(cell)];
    return least + (1 - least) * strength;
  };

  const unmeasured = cells.filter((cell) => movementAt(cell) === null);
  /** @param {string} name @param {Cell[]} members */
  const region = (name, members) => {
    const squares = members.map(box).map(({ x, y }) => `M${x} ${y}h${width}v${height}h${-width}z`);
    return svg("path", { class: name, d: squares.join("") });
  };

  const readout = h("p", { class: "readout", "aria-live": "polite" });
  const ring = svg("rect", { class: "ring" });
  let cursor = worst;
  /** @param {Cell} cell */
  function show({ row, column }) {
    cursor = { row: clamped(row, rows), column: clamped(column, columns) };
    for (const [name, value] of Object.entries(box(cursor))) ring.setAttribute(name, `${value}`);
    const output = isPooled ? "the output" : `the output at ${group(cursor.row)}`;
    const effect = size(cursor)
      ? `moves ${output} by ${format.number(size(cursor), 2)}`
      : `does not move ${output}`;
    const text = `Changing ${group(cursor.column)} ${effect}.`;
    const verdict = size(cursor) > 0 && VERDICTS[shade(cursor)];
    fill(readout, movementAt(cursor) === null ? "Not measured." : text, verdict);
  }
  show(worst);

  const every = Math.ceil(columns / MOST_TICKS);
  const ticks = moved.map((_, index) => index).filter((index) => index % every === 0);
  const area = svg("rect", { class: "area", width: SIDE, height: bottom });
  area.addEventListener("pointermove", (event) => {
    const bounds = area.getBoundingClientRect();
    const row = Math.floor((rows * (event.clientY - bounds.top)) / bounds.height);
    show({ row, column: Math.floor((columns * (event.clientX - bounds.left)) / bounds.width) });
  });
  const { left, top, right } = MARGIN;
  const picture = svg(
    "svg",
    {
      viewBox: `${-left} ${-top} ${left + SIDE + right} ${top + bottom + MARGIN.bottom}`,
      role: "img",
      tabindex: 0,
      "aria-label": `Map of which ${unit}s move which outputs. The arrow keys read its cells.`,
      onpointerleave: () => show(worst),
      onkeydown: (/** @type {KeyboardEvent} */ event) => {
        if (!Object.hasOwn(MOVES, event.key)) return;
        event.preventDefault();
        const [down, across] = MOVES[event.key];
        show({ row: cursor.row + down, column: cursor.column + across });
      },
    },
    region("forbidden", cells.filter(isForbidden)),
    region("unmeasured", unmeasured),
    moving.map((cell) =>
      svg("rect", {
        class: shade(cell),
        "fill-opacity": opacity(cell).toFixed(2),
        ...box(cell),
      }),
    ),
    ticks.map((at) => svg("text", { x: (at + 0.5) * width, y: bottom + 13 }, edges[at])),
    !isPooled &&
      ticks.map((at) => svg("text", { class: "y", x: -5, y: (at + 0.5) * height + 3 }, edges[at])),
    svg("text", { x: SIDE / 2, y: bottom + 29 }, `changed input ${unit}`),
    isPooled
      ? svg("text", { class: "y", x: -5, y: bottom / 2 + 3 }, "output")
      : svg("text", { transform: `translate(-34 ${bottom / 2}) rotate(-90)` }, `output ${unit}`),
    ring,
    area,
  );
  const legend = Object.entries(KEY)
    .filter(([name]) => name !== "unmeasured" || unmeasured.length)
    .filter(([name]) => name !== "exempt" || moving.some(isExempt))
    .map(([name, text]) => h("span", {}, h("i", { class: name }), text));
  return h(
    "figure",
    { class: "leak-map" },
    picture,
    h("figcaption", {}, h("p", { class: "key faint" }, legend), readout),
  );
}

/** @param {number} index @param {number} count */
function clamped(index, count) {
  return Math.min(Math.max(index, 0), count - 1);
}
