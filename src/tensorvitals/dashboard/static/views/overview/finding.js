// One finding: its cause, source lines, advice and evidence.

import { ask, isOffline } from "../../api.js";
import { fill, h, notice, svg, withCode } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { recoveries } from "../../timeline.js";
import { inLayers } from "../layers/place.js";
import { leakMap } from "./leak-map.js";

/** @typedef {import("./types.js").Finding} Finding */
/** @typedef {import("./types.js").Evidence} Evidence */

const STEPS_BEFORE = 60;
const STEPS_AFTER = 20;
const MOST_SAMPLES = 12;
const SOURCE_LINE = /^(\S+:\d+) {2,}(.*)$/;
const OF_LABELS = ["label_shift", "unlearnable_token"];
const CHART = { width: 320, height: 64, pad: 6 };

/** @param {Finding} finding @returns {Promise<Evidence | null>} */
export function evidenceOf({ kind, step, rank, where }) {
  return ask("overview/evidence", { run: state.run(), kind, step, rank, where });
}

/** The state that shows a finding's layer, or all, at its step. @param {Finding} finding @param {Evidence | null} evidence */
export function placeOf(finding, evidence) {
  const [series] = evidence?.series ?? [];
  const usual = finding.phase === "backward" ? "output_grad" : "output";
  return inLayers({
    layer: finding.where || (series?.is_of_layer ? "" : null),
    step: finding.step,
    signal: series?.signal ?? finding.signal ?? usual,
    slot: finding.slot,
    rank: finding.rank || null,
    from: Math.max(finding.step - STEPS_BEFORE, 0),
    to: finding.step + STEPS_AFTER,
  });
}

/**
 * @param {Finding} finding
 * @param {{isOpen: boolean, hasLayers: boolean, hasRanks: boolean, example: HTMLElement}} options
 */
export function findingCard(finding, { isOpen, hasLayers, hasRanks, example }) {
  const [headline, ...details] = finding.message.split("\n");
  const pictures = h("div", { class: "pictures" });
  const buttons = h("p", { class: "toolbar" });
  /** @type {Evidence | null | undefined} */
  let evidence;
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
      buttons,
      facts(finding, hasRanks),
    ),
    h("div", { class: "evidence" }, pictures),
  );

  let isOutdated = true;

  async function update(isStale = false) {
    isOutdated ||= isStale;
    if (card.open && isOutdated) {
      isOutdated = false;
      try {
        const found = await evidenceOf(finding);
        // What has not changed is left alone, so that a map keeps its cursor.
        if (JSON.stringify(found) !== JSON.stringify(evidence)) {
          const charts = found?.series.map((series) => figure(series, finding.step));
          fill(pictures, found?.leak_map && leakMap(found.leak_map), charts);
        }
        evidence = found;
      } catch (error) {
        evidence = undefined;
        fill(pictures, notice(error));
      }
    }
    const showExample = () => example.focus();
    const isOfLabels = OF_LABELS.includes(finding.kind) && !example.hidden;
    fill(
      buttons,
      hasLayers && link(finding, evidence ?? null),
      isOfLabels && h("button", { type: "button", onclick: showExample }, "Show the example"),
    );
  }
  return { card, update, finding };
}

/** The link to the view that has more of the evidence. @param {Finding} finding @param {Evidence | null} evidence */
function link(finding, evidence) {
  const style = finding.severity === "note" ? "button" : "button primary";
  if (evidence?.series[0]?.table === "timings" && !isOffline) {
    const href = state.link({ view: "profile", from: null, to: null, rank: finding.rank || null });
    return h("a", { class: style, href }, "Show the profile");
  }
  const place = placeOf(finding, evidence);
  const what = place.layer === null ? "all layers" : format.layer(finding.where);
  const text = `Show ${what} at step ${format.count(finding.step)}`;
  return h("a", { class: style, href: state.link(place) }, text);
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

/** @param {import("./types.js").Series} series @param {number} step */
function figure(series, step) {
  const values = series.values.map(Number);
  const finite = values.filter(Number.isFinite);
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const scaled = low > 0 && high > 100 * low ? Math.log : Number;
  const [first, last] = [Math.min(series.steps[0], step), Math.max(...series.steps, step)];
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
    return `${pen}${x(series.steps[index])} ${y(value)}h0`;
  });
  const faults = values.map(
    (value, index) =>
      !Number.isFinite(value) &&
      svg("rect", {
        class: Number.isNaN(value) ? "nan" : "inf",
        x: x(series.steps[index]) - 2,
        width: 4,
        height: Number.isNaN(value) ? height : height / 3,
      }),
  );
  // These are drawn last, since a recovery is often at the step of a fault's bar.
  const actions = recoveries()
    .filter((mark) => first <= mark.step && mark.step <= last)
    .map(({ step: at, label }) =>
      svg(
        "g",
        { class: "recovery" },
        svg("title", {}, label),
        svg("line", { x1: x(at), x2: x(at), y2: height }),
        svg("rect", { x: x(at) - 4, y: 1, width: 8, height: 8, rx: 2 }),
      ),
    );
  const range = finite.length ? `, ${format.ends(low, high, 3).join(" to ")}` : "";
  const caption = `${series.label}${range}${scaled === Math.log ? " on a log scale" : ""}`;
  const kinds = new Set(
    values.filter((value) => !Number.isFinite(value)).map((v) => format.number(v)),
  );
  const keys = [
    kinds.size > 0 && `Bars mark ${[...kinds].join(" and ")}.`,
    actions.length > 0 && "Squares mark recoveries.",
  ].filter(Boolean);
  return h(
    "figure",
    { class: "series" },
    svg(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption },
      svg("line", { x1: x(step), x2: x(step), y2: height }),
      faults,
      svg("path", { d: path.join("") }),
      actions,
    ),
    h(
      "figcaption",
      { class: "faint" },
      `${caption}, ${format.steps(first, last)}`,
      keys.length > 0 && `. ${keys.join(" ")}`,
    ),
  );
}
