// What the chosen runs have logged, all together.

import { ask, isOffline } from "../../api.js";
import * as state from "../../state.js";

/**
 * @typedef {object} Entry
 * @property {string} name
 * @property {string} kind "scalar", or a kind of media.
 * @property {boolean} isLoss
 * @property {Map<string, number[]>} runs Those that have it; of media, with each item's step.
 */

/**
 * @typedef {object} Catalog
 * @property {Entry[]} entries
 * @property {string[]} runs Those that can be read.
 * @property {string[]} problems
 * @property {number[]} ranks
 * @property {boolean} hasTimes
 * @property {RunMark[]} rewinds
 * @property {Map<string, string>} stamps
 * @property {Map<string, string>} mediaStamps
 */

/** @typedef {import("../../curve.js").Mark & {run: string}} RunMark */
/** @typedef {{stamp: string, ranks: number[]}} Listing */
/** @typedef {Listing & {names: string[], losses: string[], rewinds: number[], has_times: boolean}} Numbers */
/** @typedef {Listing & {series: {name: string, kind: string, steps: number[]}[]}} Media */

/** @param {string[]} runs @returns {Promise<Catalog>} */
export async function readCatalog(runs) {
  const answers = await Promise.allSettled(runs.map(readListings));
  const read = answers.flatMap((answer) => (answer.status === "fulfilled" ? [answer.value] : []));
  /** @type {Map<string, Entry>} */
  const entries = new Map();
  /** @param {string} name @param {string} kind */
  function entry(name, kind, isLoss = false) {
    const found = entries.get(`${kind} ${name}`) ?? { name, kind, isLoss, runs: new Map() };
    entries.set(`${kind} ${name}`, found);
    return found;
  }
  for (const { run, numbers, media } of read) {
    const losses = new Set(numbers.losses);
    for (const name of numbers.names) entry(name, "scalar", losses.has(name)).runs.set(run, []);
    for (const { name, kind, steps } of media.series) entry(name, kind).runs.set(run, steps);
  }
  const ranks = new Set(read.flatMap(({ numbers, media }) => [...numbers.ranks, ...media.ranks]));
  return {
    entries: [...entries.values()],
    runs: read.map(({ run }) => run),
    problems: answers.flatMap((answer, index) =>
      answer.status === "rejected" ? [`${runs[index]}: ${answer.reason.message}`] : [],
    ),
    ranks: [...ranks].sort((a, b) => a - b),
    hasTimes: read.some(({ numbers }) => numbers.has_times),
    rewinds: read.flatMap(({ run, numbers }) =>
      numbers.rewinds.map((step) => ({ run, step, label: "resumed", severity: "note" })),
    ),
    stamps: new Map(read.map(({ run, numbers }) => [run, numbers.stamp])),
    mediaStamps: new Map(read.map(({ run, media }) => [run, media.stamp])),
  };
}

/** The alarms. A run whose findings cannot be read says so on its overview. @param {string[]} runs */
export async function readMarks(runs) {
  const lists = runs.map(async (run) => {
    /** @type {import("../../curve.js").Mark[]} */
    const marks = await ask("metrics/marks", { run }).catch(() => []);
    return marks.map((mark) => ({ ...mark, run }));
  });
  return (await Promise.all(lists)).flat();
}

/** @param {string} run */
async function readListings(run) {
  /** @type {[Numbers, Media]} */
  const [numbers, media] = await Promise.all([
    ask("metrics/names", { run }),
    ask("media/names", { run }),
  ]);
  // Other views share the key, so it may name a rank that this run does not have.
  const rank = state.number("rank");
  const ranks = [...numbers.ranks, ...media.ranks];
  if (isOffline || rank === null || !ranks.includes(rank)) return { run, numbers, media };
  return { run, numbers, media: /** @type {Media} */ (await ask("media/names", { run, rank })) };
}
