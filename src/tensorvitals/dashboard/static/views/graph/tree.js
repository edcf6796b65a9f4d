// Which parts are on screen: the tree of modules, and how far it is unfolded.

import * as state from "../../state.js";

/**
 * @typedef {object} Part
 * @property {string} name
 * @property {string} op
 * @property {"module" | "op" | "end" | "state" | "scope"} kind
 * @property {string | null} parent
 * @property {string | null} source
 * @property {string[]} inputs
 * @property {string[]} consumers
 */
/** @typedef {{step: number, where: string, message: string, op: string | null, source: string | null}} Alarm */
/**
 * @typedef {object} Outline
 * @property {"trace" | "ran" | "defined"} basis
 * @property {Part[]} parts
 * @property {Alarm | null} alarm
 * @property {string | null} culprit
 * @property {string[]} downstream
 * @property {string[]} saved
 * @property {boolean} imported
 */

const COMFORTABLE = 30; // boxes

export class Tree {
  /** @param {Outline} outline */
  constructor(outline) {
    this.outline = outline;
    this.parts = new Map(outline.parts.map((part) => [part.name, part]));
    /** @type {Map<string | null, Part[]>} Parameters would double the drawing, and are left out. */
    this.children = new Map();
    for (const part of outline.parts.filter(({ kind }) => kind !== "state")) {
      if (!this.children.has(part.parent)) this.children.set(part.parent, []);
      this.children.get(part.parent)?.push(part);
    }
    this.culprit = this.boxOf(outline.culprit);
    const around = new Set(this.lineage(this.culprit));
    const reached = outline.downstream.flatMap((name) => this.lineage(name));
    this.downstream = new Set(reached.filter((name) => !around.has(name)));
    this.usual = new Set([...this.comfortable(), ...around]);
  }

  /** The name, and those of all around it but the model. @param {string | null} name */
  lineage(name) {
    const names = [];
    for (let at = name; at; at = this.parts.get(at)?.parent ?? null) names.push(at);
    return names;
  }

  /** The box that shows a node. For a parameter, that is its module or its consumer. @param {string | null} name */
  boxOf(name) {
    const part = name === null ? undefined : this.parts.get(name);
    if (part?.kind === "state") return part.parent || (part.consumers[0] ?? null);
    return part?.name ?? null;
  }

  /** Modules of one type unfold together, the outer first, while the drawing stays small. */
  comfortable() {
    const open = [];
    let level = this.children.get("") ?? [];
    let boxes = level.filter((part) => part.kind !== "end").length;
    while (level.length) {
      const holders = level.filter((part) => this.children.has(part.name));
      level = [];
      for (const op of new Set(holders.map((part) => part.op))) {
        const alike = holders.filter((part) => part.op === op);
        const inside = alike.flatMap((part) => this.children.get(part.name) ?? []);
        if (boxes + inside.length - alike.length > COMFORTABLE && boxes > COMFORTABLE / 3) continue;
        if (boxes + inside.length > 4 * COMFORTABLE) continue;
        boxes += inside.length - alike.length;
        open.push(...alike.map((part) => part.name));
        level.push(...inside);
      }
    }
    return open;
  }

  /** An op is chosen along with its layer, so a layer that another view chooses replaces it. */
  chosen() {
    const [layer, node] = [state.get("layer"), this.parts.get(state.get("graph.node") ?? "")];
    if (node?.name && this.layerOf(node) === layer) return node;
    return this.parts.get(layer ?? this.outline.culprit ?? "\0");
  }

  /** @param {Part} part */
  layerOf(part) {
    const isRecorded = this.outline.imported || part.kind === "module" || part.kind === "state";
    return isRecorded ? part.name : (part.parent ?? "");
  }

  /** The state in which it is chosen, and not folded away. @param {Part} part */
  choosing(part) {
    const around = this.lineage(this.boxOf(part.name)).slice(1);
    const layer = this.layerOf(part);
    return {
      layer,
      "graph.node": layer === part.name ? null : part.name,
      // Modules that the last selection unfolded stay unfolded.
      "graph.open": [...this.open()].filter((name) => !this.usual.has(name)),
      "graph.shut": state.all("graph.shut").filter((name) => !around.includes(name)),
    };
  }

  /** The names of the modules that are unfolded. */
  open() {
    const around = this.lineage(this.boxOf(this.chosen()?.name ?? null)).slice(1);
    const open = new Set([...this.usual, ...around, ...state.all("graph.open")]);
    for (const name of state.all("graph.shut")) open.delete(name);
    return new Set([...open].filter((name) => this.children.has(name)));
  }

  /** @param {string} name @param {boolean} isOpen */
  setOpen(name, isOpen) {
    const others = (/** @type {string} */ key) => state.all(key).filter((one) => one !== name);
    state.set({
      "graph.open": [...others("graph.open"), isOpen && name],
      "graph.shut": [...others("graph.shut"), !isOpen && name],
    });
  }

  /** The outermost folded module around a part, or the part. @param {string} name @param {Set<string>} open */
  shownFor(name, open) {
    return this.lineage(name).findLast((one) => !open.has(one)) ?? name;
  }

  /** Each connection between two boxes, once. @param {Set<string>} open */
  edges(open) {
    /** @type {Map<string, [string, string]>} */
    const edges = new Map();
    const isLeaf = (/** @type {string} */ name) =>
      this.parts.get(name)?.kind !== "state" && !this.children.has(name);
    for (const part of this.outline.parts.filter(({ name }) => isLeaf(name))) {
      for (const input of part.inputs.filter(isLeaf)) {
        const [from, to] = [input, part.name].map((name) => this.shownFor(name, open));
        if (from !== to) edges.set(JSON.stringify([from, to]), [from, to]);
      }
    }
    return [...edges.values()];
  }
}
