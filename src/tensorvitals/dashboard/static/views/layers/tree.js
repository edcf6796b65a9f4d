// The module tree over the map's rows, and which of its nodes are in view.

import * as format from "../../format.js";
import * as state from "../../state.js";
import { slotName, withSlots } from "./signals.js";

/**
 * @typedef {object} Node
 * @property {string} name
 * @property {number | null} slot That of a head, an expert, or a module's further output.
 * @property {string} text Its name within its parent.
 * @property {number} depth
 * @property {number | null} row Its own row of the map. A ModuleList has none.
 * @property {number[]} members Its own row, and those of all under it.
 * @property {Node[]} children
 */
/** @typedef {{node: Node, isOpen: boolean}} Line */

const MOST_LINES = 44; // at first, so that a large model opens on one screen

/** "a.b" gives "a" and "a.b". @param {string} name */
export function pathOf(name) {
  const parts = name.split(".");
  return parts.map((_, end) => parts.slice(0, end + 1).join("."));
}

/** @param {string} signal @param {[name: string, slot: number][]} rows @param {(name: string) => boolean} isWanted */
export function treeOf(signal, rows, isWanted) {
  const slotted = withSlots(signal, rows);
  /** @type {Node[]} */
  const top = [];
  /** @type {Map<string, Node>} */
  const known = new Map();
  /** @param {Node[]} siblings @param {string} name @param {string} text */
  function add(siblings, name, text) {
    /** @type {Node} */
    const node = { name, slot: null, text, depth: 0, row: null, members: [], children: [] };
    siblings.push(node);
    if (!known.has(name)) known.set(name, node);
    return node;
  }
  rows.forEach(([name, slot], row) => {
    if (!isWanted(name)) return;
    let siblings = top;
    for (const part of pathOf(name)) {
      const text = format.layer(part.slice(part.lastIndexOf(".") + 1));
      let node = known.get(part) ?? add(siblings, part, text);
      if (part === name && slotted.has(name)) {
        node.members.push(row);
        node = Object.assign(add(node.children, name, slotName(signal, slot)), { row, slot });
      } else if (part === name) {
        // A module's further outputs are siblings of its first.
        if (node.row !== null) node = add(siblings, name, text);
        Object.assign(node, { row }, slot && { slot, text: `${text} [${slot}]` });
      }
      node.members.push(row);
      siblings = node.children;
    }
  });
  return joinChains(top, 0);
}

/** A level with no row and one child is redundant, so "transformer" and "h" become one line. @param {Node[]} nodes @param {number} depth @returns {Node[]} */
function joinChains(nodes, depth) {
  return nodes.map((first) => {
    let node = first;
    while (node.row === null && node.children.length === 1 && node.children[0].name !== node.name) {
      const [only] = node.children;
      node = { ...only, text: `${node.text}.${only.text}` };
    }
    return { ...node, depth, children: joinChains(node.children, depth + 1) };
  });
}

/** @param {Node[]} nodes @returns {number} */
export function levelsOf(nodes) {
  return nodes.reduce((most, node) => Math.max(most, 1 + levelsOf(node.children)), 0);
}

/** As many levels as fit on a screen. @param {Node[]} top */
export function fittingLevels(top) {
  const count = (/** @type {number} */ levels) => walk(top, (n) => n.depth + 1 < levels).length;
  let levels = levelsOf(top);
  // A few lines too many are better than a handful that hide everything.
  while (levels > 1 && count(levels) > MOST_LINES && count(levels - 1) > MOST_LINES / 5) levels--;
  return levels;
}

/** @param {Node[]} top @param {number} levels */
export function linesOf(top, levels) {
  const [folded, unfolded] = ["fold", "unfold"].map((key) => new Set(state.all(key)));
  return walk(top, ({ name, depth }) => {
    return !folded.has(name) && (unfolded.has(name) || depth + 1 < levels);
  });
}

/** @param {Line} line */
export function flip({ node, isOpen }) {
  if (!node.children.length) return;
  const others = (/** @type {string} */ key) => state.all(key).filter((one) => one !== node.name);
  const [from, to] = isOpen ? ["unfold", "fold"] : ["fold", "unfold"];
  state.set({ [from]: others(from), [to]: [...others(to), node.name] });
}

/**
 * Return the line of a slot, or else of the name, of its first child, or of its nearest ancestor.
 * @param {Line[]} lines @param {string} name @param {number | null} slot
 */
export function lineOf(lines, name, slot) {
  const exact = lines.findIndex(({ node }) => node.name === name && node.slot === slot);
  const names = lines.map((line) => line.node.name);
  const [own, ...holders] = pathOf(name)
    .reverse()
    .map((part) => names.indexOf(part));
  const part = names.findIndex((one) => one.startsWith(`${name}.`));
  return [exact, own, part, ...holders].find((index) => index >= 0);
}

/** @param {Node[]} nodes @param {(node: Node) => boolean} opens @returns {Line[]} */
function walk(nodes, opens) {
  return nodes.flatMap((node) => {
    const isOpen = node.children.length > 0 && opens(node);
    return [{ node, isOpen }, ...(isOpen ? walk(node.children, opens) : [])];
  });
}
