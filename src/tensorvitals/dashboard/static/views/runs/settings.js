// The runs' settings: which of them differ, how they sort, and the filter on them.

import { matcher } from "../../controls.js";
import * as format from "../../format.js";

/** @typedef {import("./types.js").Run} Run */

/** @param {Run} run @param {string} key */
export function settingOf({ config }, key) {
  return Object.hasOwn(config, key) ? config[key] : undefined;
}

/**
 * Among the runs that have a config; those that take most values come first. An optimizer's setting
 * is left out if it only repeats an option.
 * @param {Run[]} runs
 */
export function differingKeys(runs) {
  const configured = runs.filter((run) => Object.keys(run.config).length);
  const columns = [...new Set(configured.flatMap((run) => Object.keys(run.config)))]
    .map((key) => {
      const texts = configured.map((run) => JSON.stringify(settingOf(run, key)));
      return { key, values: new Set(texts).size, text: texts.join() };
    })
    .filter(({ values }) => values > 1);
  /** @param {{key: string}} column */
  const isDerived = ({ key }) => key.startsWith("optimizer_settings.");
  const given = new Set(columns.filter((one) => !isDerived(one)).map(({ text }) => text));
  return columns
    .filter((one) => !(isDerived(one) && given.has(one.text)))
    .sort((a, b) => b.values - a.values)
    .map(({ key }) => key);
}

/** The number that a value is or spells, or else NaN. YAML reads `1e-4` as text. @param {unknown} value */
export function asNumber(value) {
  if (typeof value === "string" && value.trim()) return Number(value);
  return typeof value === "number" ? value : Number.NaN;
}

/** What is missing or NaN comes last in either order. @param {unknown} a @param {unknown} b */
export function compare(a, b, isDescending = false) {
  const [lacksA, lacksB] = [a, b].map(
    (one) => one === null || one === undefined || Number.isNaN(one),
  );
  if (lacksA || lacksB) return Number(lacksA) - Number(lacksB);
  const order =
    asNumber(a) - asNumber(b) ||
    format.setting(a).localeCompare(format.setting(b), "en", { numeric: true });
  return isDescending ? -order : order;
}

/**
 * Return the runs that fit every term of the query, or the whole of it, as a name with spaces does.
 * @param {Run[]} runs @param {string} query
 */
export function filtered(runs, query) {
  const terms = query
    .replace(/\s*=\s*/g, "=")
    .split(/,?\s+/)
    .map(testOf);
  const whole = testOf(query);
  return runs.filter((run) => whole(run) || terms.every((fits) => fits(run)));
}

/**
 * `KEY=NUMBER` compares by value, however either is written. Anything else is matched as text.
 * @param {string} query @returns {(run: Run) => boolean}
 */
function testOf(query) {
  const matches = matcher(query);
  const [, wanted, text] = /^\s*([^=]+?)\s*=(.+)$/.exec(query.toLowerCase()) ?? [];
  const number = asNumber(text);
  /** @param {string} key */
  const isWanted = (key) => `.${key.toLowerCase()}`.endsWith(`.${wanted}`);
  /** @param {string} key @param {unknown} value */
  const fits = (key, value) =>
    !Number.isNaN(number) && isWanted(key) && !Number.isNaN(asNumber(value))
      ? asNumber(value) === number
      : matches(`${key}=${format.setting(value)}`);
  return (run) =>
    [run.name, run.imported_from ?? run.state].some(matches) ||
    Object.entries(run.config).some(([key, value]) => fits(key, value));
}
