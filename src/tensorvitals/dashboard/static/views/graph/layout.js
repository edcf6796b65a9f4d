// Places boxes in layers, from top to bottom. An unfolded module is laid out by itself, and is then
// one box among its siblings, with a port on its edge for each value that crosses it.

import { arrange } from "./rows.js";

/** @typedef {import("./tree.js").Part} Part */
/** @typedef {import("./rows.js").Spot} Spot */
/** @typedef {{from: string, points: [number, number][], ends: boolean, goesBack?: boolean}} Wire */
/**
 * @typedef {object} Box Positions are relative to the box around it.
 * @property {Part} part
 * @property {number} x
 * @property {number} y
 * @property {number} width
 * @property {number} height
 * @property {Box[]} [boxes] Only if it is unfolded.
 * @property {Wire[]} wires
 * @property {Map<string, number>} ins Where each value enters, from the left edge.
 * @property {Map<string, number>} outs
 */
/** @typedef {{from: string, a?: Box, b?: Box}} Link Without `a` it comes in; without `b` it leaves. */

export const TITLE_HEIGHT = 26;
const [HEIGHT, OP_HEIGHT, GAP, PADDING] = [26, 20, 20, 14];

/**
 * @param {import("./tree.js").Tree} tree
 * @param {Set<string>} open
 * @param {(part: Part) => number} widthOf
 */
export function layOut(tree, open, widthOf) {
  /** @param {Part} part @param {[string, string][]} edges Those with an end in it. @returns {Box} */
  function boxFor(part, edges) {
    const height = part.kind === "op" ? OP_HEIGHT : HEIGHT;
    /** @type {Box} */
    const box = {
      part,
      x: 0,
      y: 0,
      width: widthOf(part),
      height,
      wires: [],
      ins: new Map(),
      outs: new Map(),
    };
    if (part.name && !open.has(part.name)) return box;
    const children = tree.children.get(part.name) ?? [];
    const childAround = (/** @type {string} */ name) =>
      tree.lineage(name).find((one) => tree.parts.get(one)?.parent === part.name);
    const ends = edges.map((edge) => edge.map(childAround));
    const within = (/** @type {Part} */ child) =>
      edges.filter((_, at) => ends[at].includes(child.name));
    const boxes = children.map((child) => boxFor(child, open.has(child.name) ? within(child) : []));
    const named = new Map(boxes.map((one) => [one.part.name, one]));
    /** @type {Map<string, Link>} */
    const links = new Map();
    for (const [at, [from]] of edges.entries()) {
      const [a, b] = ends[at].map((name) => named.get(name ?? ""));
      if (a !== b) links.set(JSON.stringify([from, ends[at]]), { from, a, b });
    }
    fillIn(box, boxes, [...links.values()]);
    return box;
  }
  return boxFor(/** @type {Part} */ (tree.parts.get("")), tree.edges(open));
}

/** @param {Box} frame @param {Box[]} boxes In the order of execution. @param {Link[]} links */
function fillIn(frame, boxes, links) {
  const order = new Map(boxes.map((box, at) => [box, at]));
  const goesBack = (/** @type {Link} */ { a, b }) =>
    a && b && Number(order.get(a)) > Number(order.get(b));
  const forward = links.filter((link) => !goesBack(link));
  // The consumers of a module that is called again go below the inputs of that later call.
  const waits = links
    .filter(goesBack)
    .flatMap((back) =>
      forward.filter(({ a }) => a === back.b).map(({ from, b }) => ({ from, a: back.a, b })),
    );
  const ordering = waits.filter((link) => link.a !== link.b && !goesBack(link));
  const depths = depthsOf(boxes, [...forward, ...ordering]);
  const last = Math.max(0, ...depths.values()) + 1;
  /** @type {Map<Box | string, Spot>[]} The first and the last row are the ports. */
  const rows = Array.from({ length: last + 1 }, () => new Map());
  /** @param {number} depth @param {Box | string} held A box, or the value that passes by. */
  function spot(depth, held) {
    const width = typeof held === "string" ? 0 : held.width;
    if (!rows[depth].has(held)) rows[depth].set(held, { x: 0, width, above: [], below: [] });
    return /** @type {Spot} */ (rows[depth].get(held));
  }
  for (const [box, depth] of depths) spot(depth, box);
  const routes = forward.map(({ from, a, b }) => {
    const [top, bottom] = [(a && depths.get(a)) ?? 0, (b && depths.get(b)) ?? last];
    const spots = [spot(top, a ?? from)];
    for (let depth = top + 1; depth <= bottom; depth++) {
      const [before, next] = [
        spots[spots.length - 1],
        spot(depth, depth === bottom && b ? b : from),
      ];
      before.below.push(next);
      next.above.push(before);
      spots.push(next);
    }
    return { top, spots };
  });

  const inner = arrange(rows.map((row) => [...row.values()]));
  const title = frame.part.name ? TITLE_HEIGHT : 0;
  frame.width = Math.max(inner + 2 * PADDING, frame.width);
  const shift = (frame.width - inner) / 2;
  /** @type {[number, number][]} */
  const bands = [[title - GAP / 2, title - GAP / 2]];
  for (const row of rows.slice(1)) {
    const held = [...row.keys()].filter((one) => typeof one !== "string");
    const top = bands[bands.length - 1][1] + GAP;
    bands.push([top, top + Math.max(0, ...held.map((box) => box.height))]);
    for (const box of held) {
      [box.x, box.y] = [Number(row.get(box)?.x) + shift - box.width / 2, top];
    }
  }
  frame.height = bands[last][0] - GAP / 4;
  bands[last] = [frame.height, frame.height];
  frame.boxes = boxes;

  /** @param {Box} box @param {"ins" | "outs"} side @param {string} from @param {number} [towards] */
  function port(box, side, from, towards = box.x + box.width / 2) {
    const [middle, reach] = [box.x + box.width / 2, box.width / 4];
    const offset = box[side].get(from);
    if (offset !== undefined) return box.x + offset;
    return middle + Math.max(Math.min((towards - middle) / 4, reach), -reach);
  }
  for (const [at, { from, a, b }] of forward.entries()) {
    const { top, spots } = routes[at];
    const xs = spots.map((one) => one.x + shift);
    const end = xs.length - 1;
    if (a) xs[0] = port(a, "outs", from);
    else frame.ins.set(from, xs[0]);
    if (b) xs[end] = port(b, "ins", from, xs[end - 1]);
    else frame.outs.set(from, xs[end]);
    /** @type {[number, number][]} */
    const points = xs.flatMap((x, step) =>
      bands[top + step].map((y) => /** @type {[number, number]} */ ([x, y])),
    );
    points[0][1] = a ? a.y + a.height : title;
    points[1][1] = Math.max(points[0][1], points[1][1]);
    points.pop();
    frame.wires.push({ from, points, ends: Boolean(b) });
  }
  for (const { from, a, b } of links.filter(goesBack)) {
    if (!a || !b) continue;
    const [x, below] = [port(a, "outs", from), a.y + a.height + GAP / 4];
    const [lane, level] = [frame.width - PADDING / 2, b.y + Math.min(b.height, HEIGHT) / 2];
    /** @type {[number, number][]} */
    const points = [
      [x, a.y + a.height],
      [x, below],
      [lane, below],
      [lane, level],
      [b.x + b.width, level],
    ];
    frame.wires.push({ from, points, ends: true, goesBack: true });
  }
}

/** Each box is below all its inputs, and one without any is just above its first user.
 * @param {Box[]} boxes @param {Link[]} links
 */
function depthsOf(boxes, links) {
  const depths = new Map(boxes.map((box) => [box, 1]));
  const into = (/** @type {Box} */ box) => links.filter(({ b }) => b === box);
  const depth = (/** @type {Box | undefined} */ box) => (box && depths.get(box)) ?? 0;
  for (const box of boxes) {
    depths.set(box, 1 + Math.max(0, ...into(box).map(({ a }) => depth(a))));
  }
  for (const box of boxes.toReversed()) {
    const users = links.filter(({ a, b }) => a === box && b).map(({ b }) => depth(b));
    if (users.length && !into(box).length) depths.set(box, Math.min(...users) - 1);
  }
  return depths;
}
