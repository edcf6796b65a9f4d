// The table of runs, and the ticks that choose among them.

import { elided, h } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { runColor } from "../../theme.js";
import { compare, settingOf } from "./settings.js";

/** @typedef {import("./types.js").Run} Run */
/** @typedef {import("./types.js").Ranking} Ranking */
/** @typedef {import("../../dom.js").Child} Child */
/**
 * @typedef {object} Column
 * @property {string} key
 * @property {string} title
 * @property {(run: Run) => unknown} value
 * @property {(run: Run) => Child | Child[]} cell
 * @property {boolean} [isNumber]
 * @property {boolean} [startsDown] The first click on its heading puts the largest first.
 */

const PAGE = 200;
const MOST_SETTINGS = 24;

/** @type {Column[]} */
const FIRST_COLUMNS = [
  { key: "name", title: "run", value: (run) => run.name, cell: nameCell },
  { key: "state", title: "state", value: (run) => run.state, cell: stateCell },
  {
    key: "alarms",
    title: "alarms",
    value: (run) => run.alarms,
    cell: (run) => h("span", { class: run.alarms ? "badge error" : "faint" }, run.alarms),
    isNumber: true,
  },
];
/** @type {Column} */
const LOSS = {
  key: "loss",
  title: "last loss",
  value: (run) => (run.loss === null ? null : Number(run.loss)),
  cell: (run) => format.number(run.loss),
  isNumber: true,
};
/** @type {Column[]} */
const LAST_COLUMNS = [
  {
    key: "step",
    title: "last step",
    value: (run) => run.last_step,
    cell: (run) => format.count(run.last_step),
    isNumber: true,
  },
  {
    key: "created",
    title: "started",
    value: (run) => run.created,
    cell: (run) => format.date(run.created),
  },
];

/** @param {Run[]} found @param {string[]} differing @param {Ranking | null} ranking */
export function table(found, differing, ranking) {
  const ranked = ranking ? rankColumns(ranking) : [];
  const columns = [
    ...FIRST_COLUMNS,
    ...ranked,
    ...differing.slice(0, MOST_SETTINGS).map(settingColumn),
    ...(ranking?.isTrainingLoss ? [] : [LOSS]),
    ...LAST_COLUMNS,
  ];
  const asked = columns.find(({ key }) => key === state.get("sort"));
  const by = asked ?? ranked.at(0);
  const isDescending = Boolean(asked) && state.get("order") === "down";
  const sorted = by
    ? found.toSorted((a, b) => compare(by.value(a), by.value(b), isDescending))
    : found;
  const limit = state.number("rows") ?? PAGE;
  const headings = columns.map((column) => {
    const isSorted = column === by;
    const order = (isSorted ? !isDescending : column.startsDown) ? "down" : null;
    const link = {
      href: state.link({ sort: column.key, order, rows: null }),
      title: column.title,
      "data-key": `sort ${column.key}`,
    };
    return h(
      "th",
      {
        class: column.isNumber && "number",
        "aria-sort": isSorted && (isDescending ? "descending" : "ascending"),
      },
      h("a", link, column.title),
    );
  });
  const rows = sorted.slice(0, limit).map((run) => {
    const cells = columns
      .slice(0, run.problem ? 2 : undefined)
      .map((one) => h("td", { class: one.isNumber && "number" }, one.cell(run)));
    const problem = { colspan: columns.length - 2, class: "problem" };
    return h("tr", {}, h("td", {}, tick(run)), cells, run.problem && h("td", problem, run.problem));
  });
  const more = { href: state.link({ rows: limit + PAGE }), "data-key": "more" };
  return [
    h("table", {}, h("thead", {}, h("tr", {}, h("td"), headings)), h("tbody", {}, rows)),
    sorted.length > limit &&
      h("p", {}, h("a", more, `Show more of the ${sorted.length - limit} left`)),
    differing.length > MOST_SETTINGS &&
      h(
        "p",
        { class: "faint" },
        `${differing.length - MOST_SETTINGS} more settings differ. Filter the runs, or compare two.`,
      ),
  ];
}

/** The runs that the user chose. One that is merely open, as the latest is at first, is not. */
export function ticked() {
  const chosen = state.all("run");
  return chosen.length > 1 || state.get("runs.ticked") === chosen[0] ? chosen : [];
}

/** The last to be unticked stays open in the other views. @param {string[]} runs */
export function setTicked(runs) {
  const run = runs.length ? runs : state.run();
  state.set({ run, "runs.ticked": runs.length === 1 && runs[0], view: "runs" });
}

/** It drops the rest of the state: a selection within one run does not apply to another. @param {string} run */
export function linkTo(run) {
  const kept = ["theme", "runs", "runs.metric", "runs.by", "runs.better", "runs.against"];
  const values = Object.fromEntries(kept.map((key) => [key, state.get(key)]));
  return `#${state.merged({ view: "overview", run, ...values })}`;
}

/** @param {Ranking} ranking @returns {Column[]} */
function rankColumns({ metric, by, sign, standings }) {
  /** @param {Run} run */
  const place = (run) => standings.get(run.name)?.place;
  const keys = /** @type {const} */ ([by === "recent" ? by : "best", "last"]);
  const values = keys.map((key) => ({
    key,
    title: `${key} ${metric}`,
    value: (/** @type {Run} */ run) => Number(standings.get(run.name)?.[key][0]),
    cell(/** @type {Run} */ run) {
      const [value, step] = standings.get(run.name)?.[key] ?? [];
      const when = key === "recent" ? "mean from" : "at";
      const title = step !== undefined && `${when} step ${format.count(step)}`;
      return h(key === by ? "strong" : "span", { title }, format.number(value));
    },
    isNumber: true,
    startsDown: sign > 0,
  }));
  const cell = (/** @type {Run} */ run) => format.count(place(run));
  return [{ key: "place", title: "place", value: place, cell, isNumber: true }, ...values];
}

/** @param {string} key @returns {Column} */
function settingColumn(key) {
  return {
    key: `config.${key}`,
    title: key.replace(/^optimizer_settings\./, "optimizer."),
    value: (run) => settingOf(run, key),
    cell(run) {
      const text = format.setting(settingOf(run, key));
      return h("span", { class: "setting mono", title: text }, text);
    },
  };
}

/** @param {Run} run */
function tick({ name }) {
  function onchange() {
    const before = ticked();
    setTicked(before.includes(name) ? before.filter((one) => one !== name) : [...before, name]);
  }
  return h("input", {
    type: "checkbox",
    checked: ticked().includes(name),
    style: `accent-color:${runColor(name)}`,
    "aria-label": `Overlay ${name}`,
    "data-key": `tick ${name}`,
    onchange,
  });
}

/** @param {Run} run */
function nameCell({ name }) {
  const named = { title: name, "aria-label": name, "data-key": `open ${name}` };
  return h("a", { class: "run-name", href: linkTo(name), ...named }, elided(name));
}

/** @param {Run} run */
function stateCell(run) {
  return [
    h("span", { class: `badge ${run.state}` }, run.imported_from ?? run.state),
    run.damaged > 0 && h("span", { class: "badge warning" }, "damaged"),
  ];
}
