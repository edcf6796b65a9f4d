// One finding: its cause, source lines, advice and evidence.

import { ask } from "../../api.js";
import { fill, h, notice, svg, withCode } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { inLayers } from "../layers/place.js";

/** @typedef {import("./types.js").Finding} Finding */
/** @typedef {import("./types.js").Evidence} Evidence */

const STEPS_BEFORE = 60;
const STEPS_AFTER = 20;
const MOST_SAMPLES = 12;
const SOURCE_LINE = /^(\S+:\d+) {2,}(.*)$/;
const CHART = { width: 320, height: 64, pad: 6 };

/** The state that shows a finding's layer at its step. @param {Finding} finding @param {string} [signal] */
export function placeOf(finding, signal) {
  return inLayers({
    layer: finding.where,
    step: finding.step,
    signal: signal ?? finding.signal ?? (finding.phase === "backward" ? "output_grad" : "output"),
    rank: finding.rank || null,
    from: Math.max(finding.step - STEPS_BEFORE, 0),
    to: finding.step + STEPS_AFTER,
  });
}

/** @param {Finding} finding @param {{isOpen: boolean, hasLayers: boolean, hasRanks: boolean}} options */
export function findingCard(finding, { isOpen, hasLayers, hasRanks }) {
  const [headline, ...details] = finding.message.split("\n");
  const evidence = h("figure");
  /** @type {string | undefined} */
  let signal;
  const link = h(
    "a",
    { class: finding.severity === "note" ? "button" : "button primary" },
    `Show ${format.layer(finding.where)} at step ${format.count(finding.step)}`,
  );
  const card = h(
    "details",
    { class: `card finding ${finding.severity}`, open: isOpen, ontoggle: () => update() },
    h(
      "summary",
      {},
      h("span", { class: `badge ${finding.severity}` }, finding.severity),
      h("h2", {}, headline),
      h("code", { class: "faint push" }, finding.kind),
    ),
    h(
      "div",
      { class: "story" },
      details.map(detail),
      finding.advice && h("p", { class: "advice" }, h("b", {}, "Try: "), withCode(finding.advice)),
      finding.incident && h("pre", { class: "faint" }, replayCommand(finding.incident)),
      hasLayers && h("p", {}, link),
    ),
    h("div", { class: "evidence" }, evidence, facts(finding, hasRanks)),
  );

  async function update(isStale = false) {
    if (card.open && hasLayers && (isStale || !evidence.hasChildNodes())) {
      const { kind, step, rank, where } = finding;
      try {
        /** @type {Evidence | null} */
        const found = await ask("overview/evidence", { run: state.run(), kind, step, rank, where });
        signal = found?.signal;
        fill(evidence, found ? figure(found, step) : "");
      } catch (error) {
        fill(evidence, notice(error));
      }
    }
    link.href = state.link(placeOf(finding, signal));
  }
  return { card, update };
}

/** @param {string} line */
function detail(line) {
  const source = SOURCE_LINE.exec(line.trim());
  if (!source) return h("p", {}, withCode(line));
  return h("pre", { class: "source" }, h("span", { class: "faint" }, source[1]), "  ", source[2]);
}

/** The path is quoted, since this line is there to be pasted into a shell. @param {string} path */
function replayCommand(path) {
  const quoted = /^[\w./@%+=:,-]+$/.test(path) ? path : `'${path.replaceAll("'", `'"'"'`)}'`;
  return `tensorvitals replay ${quoted}`;
}

/** @param {Finding} finding @param {boolean} hasRanks */
function facts(finding, hasRanks) {
  /** @param {unknown[] | null} items */
  const some = (items) =>
    items?.length
      ? items.slice(0, MOST_SAMPLES).join(", ") + (items.length > MOST_SAMPLES ? ", …" : "")
      : null;
  const pairs = Object.entries({
    layer: finding.where || null,
    step: format.count(finding.step),
    rank: hasRanks ? finding.rank : null,
    phase: finding.phase,
    op: finding.op,
    source: finding.source?.split(/[\\/]/).at(-1),
    "micro-batch": finding.micro_batch || null,
    samples: some(finding.samples),
    "their ids": some(finding.sample_ids),
    measured: finding.measured === null ? null : format.number(finding.measured),
    threshold: finding.threshold === null ? null : format.number(finding.threshold),
  }).filter(([, value]) => value !== null && value !== undefined);
  return h(
    "dl",
    {},
    pairs.map(([name, value]) =>
      h(
        "div",
        { title: name === "source" && finding.source },
        h("dt", {}, name),
        h("dd", {}, value),
      ),
    ),
  );
}

/** @param {Evidence} evidence @param {number} step */
function figure(evidence, step) {
  const values = evidence.values.map(Number);
  const finite = values.filter(Number.isFinite);
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const scaled = low > 0 && high > 100 * low ? Math.log : Number;
  const [first, last] = [Math.min(evidence.steps[0], step), Math.max(...evidence.steps, step)];
  const { width, height, pad } = CHART;
  /** @param {number} at */
  const x = (at) => pad + ((width - 2 * pad) * (at - first)) / (last - first || 1);
  /** @param {number} value */
  const y = (value) =>
    height -
    pad -
    (height - 2 * pad) * ((scaled(value) - scaled(low)) / (scaled(high) - scaled(low)) || 0);
  const path = values.map((value, index) => {
    if (!Number.isFinite(value)) return "";
    const pen = Number.isFinite(values[index - 1]) ? "L" : "M";
    return `${pen}${x(evidence.steps[index])} ${y(value)}h0`;
  });
  const faults = values.map(
    (value, index) =>
      !Number.isFinite(value) &&
      svg("rect", {
        class: Number.isNaN(value) ? "nan" : "inf",
        x: x(evidence.steps[index]) - 2,
        width: 4,
        height: Number.isNaN(value) ? height : height / 3,
      }),
  );
  const statistic = evidence.statistic === "zeros" ? "fraction of zeros" : evidence.statistic;
  const range = finite.length ? `, ${format.number(low, 3)} to ${format.number(high, 3)}` : "";
  const caption = `${format.layer(evidence.name)} ${evidence.signal}: ${statistic}${range}`;
  const kinds = new Set(
    values.filter((value) => !Number.isFinite(value)).map((v) => format.number(v)),
  );
  return [
    svg(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption },
      svg("line", { x1: x(step), x2: x(step), y2: height }),
      faults,
      svg("path", { d: path.join("") }),
    ),
    h(
      "figcaption",
      { class: "faint" },
      `${caption}, ${format.steps(first, last)}`,
      kinds.size > 0 && `. Bars mark ${[...kinds].join(" and ")}.`,
    ),
  ];
}
