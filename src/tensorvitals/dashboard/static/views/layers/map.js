// Draws the lines in view as a heat map, with the tree as its labels.

import { isOffline } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { INF, NAN } from "../../heatmap.js";
import * as state from "../../state.js";
import { cellsOf, choiceOf, chosenRow, FOLDED } from "./cells.js";
import { isSize, namer, statisticsOf, subjectOf } from "./signals.js";
import { flip, lineOf } from "./tree.js";

/** @typedef {import("./cells.js").LayerMap} LayerMap */
/** @typedef {import("./tree.js").Line} Line */

const INDENT = 11;
const LETTER = 6.4;
const MOST_PERIODS = 4;

/**
 * @param {LayerMap} map
 * @param {Line[]} lines
 * @param {{folded: string, isRelative: boolean, findings: import("./panel.js").Finding[], types: Map<string, string>, height: number, ranks?: string}} shown
 * @returns {import("../../heatmap.js").Options}
 */
export function mapOptions(map, lines, { folded, isRelative, findings, types, height, ranks }) {
  const { signal, columns, first, last, span } = map;
  const { sources, relative, ...cells } = cellsOf(map, lines, isRelative, folded);
  const statistic = new Map(statisticsOf(signal)).get(map.statistic);
  const against = isSize(map.statistic) ? "over the layer's median" : "change within the layer";
  const layer = state.get("layer");
  const openRow = layer === null ? undefined : lineOf(lines, layer, state.number("slot"));
  const nameOf = namer(signal, map.rows);
  const rowName = (/** @type {number} */ row) => nameOf(...map.rows[row]);
  /** @param {import("./tree.js").Node} node */
  const fullName = ({ name, row }) => (row === null ? format.layer(name) : rowName(row));
  /** @param {number} row @param {number} column */
  const stepOf = (row, column) => first[column] + (map.offsets[row * columns + column] ?? 0);

  /** Return the row that has a cell's NaN, or else its Inf. @param {number} line @param {number} column */
  function faultyRow(line, column) {
    const flags = cells.flags[line * columns + column];
    const worst = flags & NAN || flags;
    const { node, isOpen } = lines[line];
    const rows = isOpen && node.row !== null ? [node.row] : node.members;
    return rows.findLast((row) => map.flags[row * columns + column] & worst);
  }

  /** @param {number} line @param {number} column */
  function describe(line, column) {
    const { node, isOpen } = lines[line];
    const [source, faulty] = [sources[line * columns + column], faultyRow(line, column)];
    /** @param {number} row */
    const valueAt = (row) => map.values[row * columns + column];
    const isKnown = source >= 0 && !Number.isNaN(valueAt(source));
    const all = format.steps(...(map.merged[column] ?? [first[column], last[column]]));
    /** @param {number | undefined} row */
    const when = (row) =>
      row === undefined || map.merged[column] ? all : `step ${format.count(stepOf(row, column))}`;
    const heading = when(faulty ?? (isKnown ? source : undefined));
    const texts = [`${fullName(node)}, ${heading}`];

    if (faulty !== undefined) {
      const flags = map.flags[faulty * columns + column];
      const faults = [flags & NAN && "NaN", flags & INF && "Inf"].filter(Boolean).join(" and ");
      texts.push(`${faulty === node.row ? "" : `${rowName(faulty)} `}holds ${faults}`);
    }
    if (isKnown) {
      const factor = format.number(relative[line * columns + column], 2);
      const times = isSize(map.statistic) ? ` (×${factor} its median)` : "";
      const own = map.flags[source * columns + column] ? all : when(source);
      const at = own === heading ? "" : `, in ${own}`;
      texts.push(`${statistic} ${format.number(valueAt(source))}${times}${at}`);
    } else if (faulty === undefined) {
      texts.push(isOpen && node.row === null ? "no value of its own" : "no value");
    }
    if (node.children.length && !isOpen) {
      const choice = choiceOf(lines[line], folded);
      const among = `the ${new Map(FOLDED).get(choice) ?? choice} of its ${format.count(node.members.length)}`;
      if (isKnown) texts.push(choice === "own" ? "its own value" : `${among}: ${rowName(source)}`);
      for (const end of ["least", "greatest"].filter((one) => one !== choice)) {
        const row = chosenRow(map, node.members, column, end);
        if (row === undefined) continue;
        texts.push(`${end} ${format.number(valueAt(row))}: ${rowName(row)}`);
      }
    }
    if (isKnown && ranks) texts.push(ranks);
    if (map.merged[column]) texts.push("The disk budget merged these steps.");
    else if (heading !== all) texts.push(`This column covers ${all}.`);
    return texts.join("\n");
  }

  /** @param {number} line @param {number} column */
  function onPick(line, column) {
    const row = faultyRow(line, column) ?? sources[line * columns + column];
    state.set({ ...opening(lines[line]), step: row < 0 ? first[column] : stepOf(row, column) });
  }

  /** A head or an expert has none. @param {Line} line */
  const typeOf = ({ node }) => (node.slot === null && types.get(node.name)) || "";
  const widths = lines.map((line) => {
    const letters = `${line.node.text}${typeOf(line)}${summaryOf(line, folded)}`.length;
    return line.node.depth * INDENT + LETTER * letters + 34;
  });
  const subject = subjectOf(signal, map.statistic);
  return {
    ...cells,
    title: [subject, isRelative && against, ranks, map.merged.some(Boolean) && "old steps merged"]
      .filter(Boolean)
      .join(", "),
    note: samplingText(map.sampling),
    rows: lines.length,
    columns,
    first,
    last,
    span,
    rowHeight: Math.min(Math.max(height / lines.length, 13), 28),
    labelWidth: Math.min(Math.max(...widths, 110), 250),
    label: (row) => {
      const line = lines[row];
      return label(line, fullName(line.node), row === openRow, typeOf(line), folded);
    },
    describe,
    selected: { row: openRow, step: state.number("step") },
    marks: findings.flatMap(({ where, step, message, ...finding }) => {
      const row = lineOf(lines, where, finding.signal === signal ? finding.slot : null);
      return row === undefined ? [] : [{ row, step, text: message.split("\n")[0] }];
    }),
    onPick,
    onFold: (row) => flip(lines[row]),
    onZoom: isOffline ? undefined : (from, to) => state.set({ from, to }, { push: true }),
  };
}

/** Say how often a signal was read, unless in every step. @param {LayerMap["sampling"]} sampling */
export function samplingText(sampling) {
  if (!sampling) return "";
  const { read, of, periods } = sampling;
  const parts = periods.slice(0, MOST_PERIODS).map(([period, from]) => {
    const since = periods.length > 1 ? ` from step ${format.count(from)}` : "";
    return `${period > 1 ? `one in ${format.count(period)}` : "each"}${since}`;
  });
  const hasOthers = periods.length === 1 && Math.abs(read - of / periods[0][0]) > 1;
  const how = `: ${hasOthers ? "mostly " : ""}${parts.join(", ")}`;
  const isRegular = periods.some(([period]) => period > 1);
  return `Read in ${format.count(read)} of ${format.counted(of, "step")}${isRegular ? how : ""}`;
}

/** The state that opens a line's layer, and leaves the map as it is. @param {Line} line */
function opening({ node }) {
  return { layer: node.name, slot: node.slot, scroll: state.get("scroll") ?? 0 };
}

/** Say what a folded line shows. @param {Line} line @param {string} folded */
function summaryOf(line, folded) {
  const { children, members } = line.node;
  if (line.isOpen || !children.length) return "";
  const choice = choiceOf(line, folded);
  return choice === "own" ? "own" : `${choice} of ${members.length}`;
}

/**
 * Not in the tab order: the map's own cursor reaches every line.
 * @param {Line} line @param {string} name @param {boolean} isChosen @param {string} type @param {string} folded
 */
function label(line, name, isChosen, type, folded) {
  const { node, isOpen } = line;
  const hasParts = node.children.length > 0;
  const folder = { type: "button", tabindex: -1, "aria-expanded": String(isOpen) };
  const opener = { href: state.link(opening(line)), tabindex: -1, title: name };
  return h(
    "div",
    { class: "branch", style: `padding-left:${node.depth * INDENT}px` },
    hasParts
      ? h("button", { ...folder, "aria-label": `Parts of ${name}`, onclick: () => flip(line) })
      : h("i"),
    h(
      "a",
      { ...opener, class: hasParts && "holder", "aria-current": isChosen && "true" },
      node.text,
    ),
    h("small", {}, type),
    hasParts && !isOpen && h("span", {}, summaryOf(line, folded)),
  );
}
