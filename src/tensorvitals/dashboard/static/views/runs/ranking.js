// Ranks runs by one metric, and holds the controls that choose it.

import { choice } from "../../controls.js";
import { h } from "../../dom.js";

/** @typedef {import("./types.js").Scores} Scores */
/** @typedef {import("./types.js").Ranking["by"]} By */

const RERANKED = { sort: null, order: null, rows: null };
/** @type {[string, string]} */
const NOTHING = ["", "nothing"];

export function ranker() {
  const metrics = choice("Rank by", "runs.metric", { ...RERANKED, "runs.better": null });
  const values = choice("Value", "runs.by", RERANKED);
  const directions = choice("Better", "runs.better", RERANKED);
  const controls = [metrics, values, directions].map((one) => one.element);
  const element = h("span", { class: "toolbar", hidden: true }, controls);
  return {
    element,
    /** @param {Scores | undefined} scores @param {Set<string>} runs @returns {import("./types.js").Ranking | null} */
    sync(scores, runs) {
      const names = Object.keys(scores?.signs ?? {});
      element.hidden = !names.length;
      if (!scores || !names.length) return null;
      const usual = usualMeasure(scores, runs);
      const metric = metrics.sync([...(usual ? [] : [NOTHING]), ...names], usual);
      values.element.hidden = !metric;
      directions.element.hidden = !metric;
      if (!metric) return null;
      const own = scores.values.filter(([run, name]) => name === metric && runs.has(run));
      // The best validation is the checkpoint that one would keep. One batch or episode is noise.
      const isLong = own.some(([, , last, recent]) => recent[1] < last[1]);
      const wanted = scores.validation.includes(metric) ? "best" : isLong ? "recent" : "last";
      const by = /** @type {By} */ (values.sync(["best", "last", "recent"], wanted));
      const better = scores.signs[metric] === 1 ? "higher" : "lower";
      const sign = directions.sync(["higher", "lower"], better) === "higher" ? 1 : -1;
      const isTrainingLoss = scores.measures.some(([, name, isLoss]) => isLoss && name === metric);
      return { metric, by, sign, isTrainingLoss, standings: standings(own, by, sign) };
    },
  };
}

/** The measure of most runs. A training loss counts only if none has another. @param {Scores} scores @param {Set<string>} runs */
function usualMeasure({ measures }, runs) {
  const own = measures.filter(([run]) => runs.has(run));
  const better = own.filter(([, , isTrainingLoss]) => !isTrainingLoss);
  const votes = new Map();
  for (const [, metric] of better.length ? better : own) {
    votes.set(metric, (votes.get(metric) ?? 0) + 1);
  }
  return [...votes].sort((a, b) => b[1] - a[1])[0]?.[0];
}

/** Equal values share a place. @param {Scores["values"]} values @param {By} by @param {number} sign */
function standings(values, by, sign) {
  /** @type {Map<string, import("./types.js").Standing>} */
  const found = new Map();
  for (const [run, , last, recent, lowest, highest] of values) {
    const all = { last, recent, best: sign > 0 ? highest : lowest };
    found.set(run, { ...all, value: Number(all[by][0]), place: null });
  }
  const finite = [...found.values()].filter(({ value }) => Number.isFinite(value));
  finite.sort((a, b) => sign * (b.value - a.value));
  for (const [at, one] of finite.entries()) {
    one.place = one.value === finite[at - 1]?.value ? finite[at - 1].place : at + 1;
  }
  return found;
}
