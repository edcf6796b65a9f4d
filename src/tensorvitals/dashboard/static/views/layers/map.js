// Draws the lines in view as a heat map, with the tree as its labels.

import { isOffline } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { INF, NAN } from "../../heatmap.js";
import * as state from "../../state.js";
import { cellsOf, isSize, STATISTICS } from "./cells.js";
import { flip, lineOf } from "./tree.js";

/** @typedef {import("./cells.js").LayerMap} LayerMap */
/** @typedef {import("./tree.js").Line} Line */

const INDENT = 11;
const LETTER = 6.4;

/**
 * @param {LayerMap} map
 * @param {Line[]} lines
 * @param {{signal: string, isRelative: boolean, findings: import("./panel.js").Finding[], types: Map<string, string>, height: number}} shown
 * @returns {import("../../heatmap.js").Options}
 */
export function mapOptions(map, lines, { signal, isRelative, findings, types, height }) {
  const { columns, first, last } = map;
  const { sources, ...cells } = cellsOf(map, lines, isRelative);
  const statistic = new Map(STATISTICS).get(map.statistic);
  const subject = map.statistic === "update_ratio" ? statistic : `${statistic} of ${signal}`;
  const against = isSize(map.statistic) ? "over the layer's median" : "change within the layer";
  const [layer, step] = [state.get("layer"), state.number("step")];
  const openRow = layer === null ? undefined : lineOf(lines, layer);

  /** @param {number | null} at */
  function columnOf(at) {
    if (at === null || at < first[0] || at > last[columns - 1]) return undefined;
    return last.findIndex((end) => end >= at);
  }

  /** @param {number} row @param {number} column */
  function describe(row, column) {
    const { node } = lines[row];
    const source = sources[row * columns + column];
    const [name, slot] = map.rows[source];
    const cell = source * columns + column;
    const flags = cells.flags[row * columns + column];
    const faults = [flags & NAN && "NaN", flags & INF && "Inf"].filter(Boolean).join(" and ");
    const isKnown = !Number.isNaN(map.values[cell]);
    const factor =
      isSize(map.statistic) && ` (×${format.number(map.relative[cell], 2)} its median)`;
    return [
      `${fullName(node.name, node.slot)}, ${format.steps(first[column], last[column])}`,
      source !== node.row && (isKnown || faults) && `in ${fullName(name, slot)}`,
      faults && `holds ${faults}`,
      isKnown && `${statistic} ${format.number(map.values[cell])}${factor || ""}`,
      !isKnown && !faults && "no value",
      map.merged[column] > 0 &&
        `over ${format.count(map.merged[column])} steps, which the disk budget merged`,
    ]
      .filter(Boolean)
      .join("\n");
  }

  const widths = lines.map(
    ({ node }) =>
      node.depth * INDENT + LETTER * `${textOf(node)}${types.get(node.name) ?? ""}`.length + 46,
  );
  return {
    ...cells,
    title: [subject, isRelative && against, map.merged.some(Boolean) && "old steps merged"]
      .filter(Boolean)
      .join(", "),
    rows: lines.length,
    columns,
    first,
    last,
    rowHeight: Math.min(Math.max(height / lines.length, 13), 28),
    labelWidth: Math.min(Math.max(...widths, 110), 230),
    label: (row) => label(lines[row], row === openRow, types.get(lines[row].node.name)),
    describe,
    selected: { row: openRow, column: columnOf(step) },
    marks: findings.flatMap((finding) => {
      const slot = finding.signal === signal ? finding.slot : null;
      const own = lines.findIndex(({ node }) => node.name === finding.where && node.slot === slot);
      const row = own < 0 ? lineOf(lines, finding.where) : own;
      const column = columnOf(finding.step);
      const text = finding.message.split("\n")[0];
      return row === undefined || column === undefined ? [] : [{ row, column, text }];
    }),
    onPick: (row, column) => state.set({ layer: lines[row].node.name, step: first[column] }),
    onFold: (row) => flip(lines[row]),
    onZoom: isOffline ? undefined : (from, to) => state.set({ from, to }, { push: true }),
  };
}

/** Not in the tab order: the map's own cursor reaches every line. @param {Line} line @param {boolean} isChosen @param {string} [type] */
function label(line, isChosen, type) {
  const { node, isOpen } = line;
  const name = fullName(node.name, node.slot);
  const hasParts = node.children.length > 0;
  const folder = { type: "button", tabindex: -1, "aria-expanded": String(isOpen) };
  const opener = { href: state.link({ layer: node.name }), tabindex: -1, title: name };
  return h(
    "div",
    { class: "branch", style: `padding-left:${node.depth * INDENT}px` },
    hasParts
      ? h("button", { ...folder, "aria-label": `Parts of ${name}`, onclick: () => flip(line) })
      : h("i"),
    h(
      "a",
      { ...opener, class: hasParts && "holder", "aria-current": isChosen && "true" },
      textOf(node),
    ),
    h("small", {}, type),
    hasParts && !isOpen && h("span", {}, node.members.length),
  );
}

/** @param {import("./tree.js").Node} node */
function textOf(node) {
  return fullName(node.text, node.slot);
}

/** @param {string} name @param {number} slot */
function fullName(name, slot) {
  return `${format.layer(name)}${slot ? ` [${slot}]` : ""}`;
}
