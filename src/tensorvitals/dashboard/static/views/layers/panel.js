// The open layer: its findings, curves, histograms and units.

import { asker } from "../../api.js";
import { curveChart } from "../../curve.js";
import { fill, h, notice, withCode } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { linesOf, shortName } from "./curves.js";
import { detailMaps } from "./details.js";
import { isProbe } from "./signals.js";

/** @typedef {import("./curves.js").History} History */
/** @typedef {{kind: string, severity: string, step: number, rank: number, where: string, signal: string | null, slot: number | null, message: string, advice: string, source: string | null}} Finding */
/** @typedef {{name: string, signal: string | null, reason: string}} Gap */
/** @typedef {{ranks: number[], signals: string[], types: [string, string][], findings: Finding[], gaps: Gap[], imported_from: string | null}} About */

const CHART_HEIGHT = 128;
const MOST_FINDINGS = 5;

export function layerPanel() {
  const [heading, found, leading, others] = [
    h("div", { class: "heading" }),
    ...[0, 1, 2].map(() => h("div", { class: "stack" })),
  ];
  const maps = detailMaps();
  const problem = h("div");
  const body = h("div", { class: "stack" }, leading, maps.element, others);
  const element = h(
    "aside",
    { class: "card stack panel", "aria-label": "Open layer", hidden: true },
    [heading, found, problem, body],
  );
  const [askHistory, askDetails] = [asker("layers/history"), asker("layers/details")];
  /** @type {Map<string, {title: HTMLElement, chart: ReturnType<typeof curveChart>, element: HTMLElement}>} */
  const charts = new Map();

  /** @type {string | undefined} */
  let opened;

  /** @param {string} signal */
  function chartOf(signal) {
    const [title, chart] = [h("h3"), charts.get(signal)?.chart ?? curveChart()];
    const one = charts.get(signal) ?? {
      title,
      chart,
      element: h("section", {}, title, chart.element),
    };
    charts.set(signal, one);
    return one;
  }

  /** @param {string} layer @param {string} signal @param {state.Values} scope @param {About} about @param {string} stamp */
  async function drawBody(layer, signal, scope, about, stamp) {
    /** @type {History} */
    const history = await askHistory({ ...scope, layer }, stamp);
    const recorded = [...new Set(history.tensors.map((tensor) => tensor.signal))];
    const signals = recorded.toSorted((a, b) => Number(b === signal) - Number(a === signal));
    for (const known of charts.keys()) if (!signals.includes(known)) charts.delete(known);
    body.hidden = !signals.length;
    fill(problem, !signals.length && notice(whyEmpty(layer, about)));
    if (!signals.length) return;
    const sections = signals.map((one) => chartOf(one).element);
    hold(leading, sections.slice(0, 1));
    hold(others, sections.slice(1));
    const marks = findingsIn(layer, about)
      .filter((one) => one.kind !== "recovery") // the chart marks each of its actions
      .map((one) => ({ ...one, label: one.kind }));
    const tensorsOf = (/** @type {string} */ one) =>
      history.tensors.filter((t) => t.signal === one);
    const drawings = signals.map((one) => {
      const { title, chart } = chartOf(one);
      const tensors = tensorsOf(one);
      const lines = linesOf(history, tensors, one === signal ? state.number("slot") : null);
      const notes = [subtitle(layer, tensors, lines.length), ranksNote(about, scope.rank)];
      fill(title, `${one} `, h("span", { class: "faint" }, notes.filter(Boolean).join(", ")));
      const log = tensors.length > 1 && !isProbe(one);
      return chart.draw(lines, { height: CHART_HEIGHT, log, marks });
    });
    await Promise.all(drawings);

    const [main] = signals.filter((one) => !isProbe(one)).flatMap(tensorsOf);
    maps.element.hidden = !main;
    if (!main) return;
    const asked = { ...scope, layer: main.name, signal: main.signal, slot: main.slot };
    /** @type {import("./details.js").Details} */
    const details = await askDetails(asked, stamp);
    const part = main.name === layer ? "" : ` of ${shortName(main)}`;
    const rank = about.ranks.length > 1 ? `, rank ${details.rank}` : "";
    maps.draw(details, `${main.signal}${part}${rank}`);
  }

  return {
    element,
    /** @param {string} layer @param {string} signal @param {state.Values} scope @param {About} about @param {string} stamp */
    async draw(layer, signal, scope, about, stamp) {
      if (layer !== opened) element.scrollTop = 0;
      opened = layer;
      const close = { type: "button", class: "quiet push", "aria-label": "Close the layer" };
      fill(
        heading,
        h("h2", {}, format.layer(layer)),
        h("span", { class: "faint" }, new Map(about.types).get(layer)),
        h(
          "button",
          { ...close, "data-key": "close", onclick: () => state.set({ layer: null }) },
          "×",
        ),
      );
      const findings = findingsIn(layer, about);
      const more = findings.length - MOST_FINDINGS;
      found.hidden = !findings.length;
      fill(
        found,
        findings.slice(0, MOST_FINDINGS).map(findingCard),
        more > 0 && h("a", { href: state.link({ view: "overview" }) }, `and ${more} more`),
      );
      await drawBody(layer, signal, scope, about, stamp).catch((error) => {
        body.hidden = true;
        fill(problem, notice(error));
      });
    },
  };
}

/** Say whose value is shown, if it may be any rank's. @param {About} about @param {unknown} rank */
export function ranksNote({ ranks }, rank) {
  return ranks.length > 1 && rank === null ? `most extreme of ${ranks.length} ranks` : undefined;
}

/** @param {string} layer @param {History["tensors"]} tensors @param {number} lines */
function subtitle(layer, tensors, lines) {
  const [{ name, signal }] = tensors;
  if (isProbe(signal)) {
    if (lines < tensors.length) return `those of ${tensors.length} that end greatest and least`;
    return name !== layer && tensors.every((one) => one.name === name) ? name : "";
  }
  if (tensors.length > 1) return "rms";
  return name === layer || shortName(tensors[0]) === signal ? "" : shortName(tensors[0]);
}

/** A layer's own findings come before those of its children. @param {string} layer @param {About} about */
function findingsIn(layer, { findings }) {
  const own = findings.filter(({ where }) => where === layer);
  return [...own, ...findings.filter(({ where }) => where.startsWith(`${layer}.`))];
}

/** @param {Finding} finding */
function findingCard({ severity, message, source, advice }) {
  const [headline, ...rest] = message.split("\n");
  const isSource = (/** @type {string} */ line) => /^\s*\S+:\d+\s/.test(line);
  return h(
    "article",
    { class: `layer-finding ${severity}` },
    h("h3", {}, headline),
    source && !rest.some(isSource) && h("pre", {}, source),
    rest.map((line) => (isSource(line) ? h("pre", {}, line.trim()) : h("p", {}, withCode(line)))),
    advice && h("p", { class: "faint" }, withCode(`Try: ${advice}`)),
  );
}

/** @param {string} layer @param {About} about */
function whyEmpty(layer, { gaps, types }) {
  const reasons = gaps.filter((gap) => gap.name === layer).map((gap) => gap.reason);
  if (reasons.length) return `It was not recorded: ${[...new Set(reasons)].join("; ")}.`;
  const holdsOthers = types.some(([name]) => name.startsWith(`${layer}.`));
  return `It has no tensor of its own in these steps.${holdsOthers ? " Open one of its children." : ""}`;
}

/** Moving a chart would take the focus from it. @param {HTMLElement} parent @param {HTMLElement[]} children */
function hold(parent, children) {
  const isSame = children.every((child, at) => parent.children[at] === child);
  if (!isSame || parent.children.length !== children.length) fill(parent, children);
}
