// The answer first: the findings, where they lie on the loss curve, and what the audit checked.

import { ask } from "../api.js";
import { toggle, unzoom } from "../controls.js";
import { curveChart } from "../curve.js";
import { fill, h, notice } from "../dom.js";
import * as format from "../format.js";
import * as state from "../state.js";
import { metricLines } from "./metrics/lines.js";
import { checklist, exampleCard } from "./overview/audit.js";
import { evidenceOf, findingCard, placeOf } from "./overview/finding.js";
import {
  blindSpots,
  ending,
  headline,
  keyFigures,
  lossName,
  notableLayers,
} from "./overview/summary.js";

/** @typedef {import("./overview/types.js").Report} Report */

const MOST_FINDINGS = 100;
const MOST_LOSSES = 5;

/** @param {HTMLElement} root */
export function open(root) {
  const title = h("div", { class: "title" });
  const example = exampleCard();
  const findings = findingList(example.element);
  const audit = h("div", { class: "stack" });
  const losses = lossCharts();
  const aside = h("div", { class: "stack" });
  const main = h("div", { class: "stack" }, losses.element, example.element);
  root.append(title, findings.element, h("div", { class: "columns" }, main, aside), audit);
  /** @type {{stamp: string, report: Report} | undefined} */
  let known;

  return async (/** @type {string} */ stamp) => {
    const isStale = known?.stamp !== stamp;
    if (isStale || !known) {
      known = { stamp, report: await ask("overview/report", { run: state.run() }) };
    }
    const { report } = known;
    fill(title, headline(report));
    fill(aside, ending(report), keyFigures(report), notableLayers(report), blindSpots(report));
    const updateAudit = async () => {
      if (isStale) {
        fill(audit, checklist(report));
        await example.update();
      }
      await findings.update(report, isStale);
    };
    await Promise.all([updateAudit(), losses.update(report)]);
  };
}

/** @param {HTMLElement} example */
function findingList(example) {
  const element = h("div", { class: "findings" });
  /** @type {Map<string, ReturnType<typeof findingCard>>} */
  let cards = new Map();
  /** @type {string | undefined} The run that the cards are of. */
  let run;
  let shown = "";
  return {
    element,
    /** @param {Report} report @param {boolean} isStale */
    async update(report, isStale) {
      const { findings } = report;
      const options = { hasLayers: !report.imported_from, hasRanks: report.ranks > 1, example };
      const isLive = run === state.run();
      run = state.run();
      const firstError = findings.find(({ severity }) => severity === "error");
      cards = new Map(
        findings.slice(0, MOST_FINDINGS).map((finding, index) => {
          const key = JSON.stringify([
            run,
            finding.kind,
            finding.step,
            finding.rank,
            finding.where,
          ]);
          const old = cards.get(key);
          if (old && JSON.stringify(old.finding) === JSON.stringify(finding)) return [key, old];
          // A finding that was amended stays as the user left it, unless it became an error.
          const isNewError = finding.severity === "error" && old?.finding.severity !== "error";
          const isOpen =
            (isNewError && (isLive || finding === firstError)) || (old?.card.open ?? index === 0);
          return [key, findingCard(finding, { ...options, isOpen })];
        }),
      );
      const verdict = findings.some((one) => one.severity !== "note") ? "" : allClear(report);
      const more = findings.length - cards.size;
      const contents = JSON.stringify([run, verdict, findings]);
      if (shown !== contents) {
        shown = contents;
        fill(
          element,
          verdict && h("p", { class: "card clear" }, verdict),
          [...cards.values()].map(({ card }) => card),
          more > 0 && notice(`${format.count(more)} more: \`tensorvitals report --json\` has all.`),
        );
      }
      await Promise.all([...cards.values()].map(({ update }) => update(isStale)));
    },
  };
}

/** @param {Report} report */
function allClear(report) {
  if (report.last_step === null) return "Nothing has been recorded yet.";
  if (report.imported_from) return "No alarm. Of another tool's log, only the loss is judged.";
  if (Object.keys(report.damaged).length) return "No alarm in what can be read. Files are damaged.";
  return report.state === "running" ? "No alarm so far." : "No alarm.";
}

function lossCharts() {
  const [log, zoom] = [toggle("log scale", "log"), unzoom()];
  const absent = notice("No loss has been logged.");
  const parts = Array.from({ length: MOST_LOSSES }, (_, index) => {
    const [heading, chart] = [h("h2"), curveChart()];
    const top = h(
      "div",
      { class: "toolbar" },
      heading,
      !index && h("span", { class: "toolbar push" }, zoom.element, log.element),
    );
    return {
      heading,
      chart,
      card: h("section", { class: "card", hidden: true }, top, chart.element),
    };
  });
  return {
    element: h(
      "div",
      { class: "stack" },
      h("div", { class: "card" }, absent),
      parts.map(({ card }) => card),
    ),
    /** @param {Report} report */
    async update(report) {
      // In reinforcement learning the losses say little, and may well rise.
      const rewards = report.headlines.filter(({ role }) => role === "reward");
      const charted = [...rewards, ...report.losses];
      absent.parentElement?.toggleAttribute("hidden", charted.length > 0);
      zoom.sync();
      const findings = report.findings
        .slice(0, MOST_FINDINGS)
        .filter(({ kind }) => kind !== "recovery");
      const marks = findings.map(({ step, severity, kind }) => ({
        step,
        severity,
        label: kind,
      }));
      /** @param {{step: number}} mark */
      const onPickMark = async (mark) => {
        const finding = findings.find(({ step }) => step === mark.step);
        if (!finding || report.imported_from) return;
        state.set(placeOf(finding, await evidenceOf(finding).catch(() => null)), { push: true });
      };
      const drawings = parts.map(async ({ heading, chart, card }, index) => {
        const loss = charted[index];
        card.hidden = !loss;
        if (!loss) return;
        fill(heading, lossName(loss));
        const lines = await metricLines(state.all("run"), loss.name, card.clientWidth);
        const height = charted.length > 1 ? 200 : 280;
        await chart.draw(lines, { log: log.sync(), marks, onPickMark, height });
      });
      await Promise.all(drawings);
    },
  };
}
