// Every run in the folder, and the settings in which they differ.

import { ask, Empty } from "../api.js";
import { search } from "../controls.js";
import { fill, h, notice } from "../dom.js";
import * as format from "../format.js";
import * as state from "../state.js";
import { runColor } from "../theme.js";

/**
 * @typedef {object} Run
 * @property {string} name
 * @property {string} state
 * @property {number | null} created
 * @property {number | null} last_step
 * @property {format.Float | null} loss
 * @property {number} alarms
 * @property {number} damaged
 * @property {string | null} problem
 * @property {string | null} imported_from
 * @property {Record<string, unknown>} config
 */
/** @typedef {{key: string, title: string, value(run: Run): unknown, cell(run: Run): import("../dom.js").Child | import("../dom.js").Child[], isNumber?: boolean}} Column */

const PAGE = 200;
const MOST_SETTINGS = 24;
const FRESH_MS = 1000;

/** @type {Column[]} */
const COLUMNS = [
  { key: "name", title: "run", value: (run) => run.name, cell: nameCell },
  { key: "state", title: "state", value: (run) => run.state, cell: stateCell },
  {
    key: "alarms",
    title: "alarms",
    value: (run) => run.alarms,
    cell: (run) =>
      !run.problem && h("span", { class: run.alarms ? "badge error" : "faint" }, run.alarms),
    isNumber: true,
  },
  {
    key: "loss",
    title: "last loss",
    value: (run) => (run.loss === null ? null : Number(run.loss)),
    cell: (run) => format.number(run.loss),
    isNumber: true,
  },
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

/** @param {HTMLElement} root */
export function open(root) {
  const filter = search("Filter by name, state or key=value", "runs");
  const actions = h("span", { class: "toolbar push" });
  const tally = h("span", { class: "faint" });
  const card = h("div", { class: "card scrolls" });
  root.append(h("div", { class: "toolbar" }, filter.element, tally, actions), card);
  /** @type {Run[]} */
  let all = [];
  let askedAt = Number.NEGATIVE_INFINITY;
  let drawn = "";

  return async () => {
    if (performance.now() - askedAt > FRESH_MS) {
      all = await ask("runs/table");
      askedAt = performance.now();
    }
    const matches = filter.sync();
    if (!all.length) {
      throw new Empty("There are no runs in this folder yet. `tensorvitals demo` makes one.");
    }
    // A redraw would take away text that is being selected.
    const picture = JSON.stringify([all, location.hash, runColor("")]);
    if (picture === drawn) return;
    drawn = picture;
    const found = all.filter((run) => searchable(run).some(matches));
    fill(
      tally,
      `${found.length < all.length ? `${found.length} of ` : ""}${format.counted(all.length, "run")}`,
    );
    fill(actions, chosenActions());
    fill(card, found.length ? table(found) : notice("No run matches the filter."));
  };
}

function chosenActions() {
  const chosen = state.all("run").length;
  if (chosen < 2) return h("span", { class: "faint" }, "Tick several to overlay or compare them.");
  return [
    h("a", { class: "button", href: state.link({ view: "metrics" }) }, `Overlay ${chosen} runs`),
    h("a", { class: "button", href: state.link({ view: "compare" }) }, "Compare the first two"),
  ];
}

/** @param {Run} run */
function searchable(run) {
  const settings = Object.entries(run.config).map(
    ([key, value]) => `${key}=${format.setting(value)}`,
  );
  return [run.name, run.imported_from ?? run.state, ...settings];
}

/** @param {Run[]} found */
function table(found) {
  const differing = differingKeys(found);
  const columns = [...COLUMNS, ...differing.slice(0, MOST_SETTINGS).map(settingColumn)];
  const by = columns.find(({ key }) => key === state.get("sort"));
  const isDescending = state.get("order") === "down";
  const sorted = by
    ? found.toSorted((a, b) => compare(by.value(a), by.value(b), isDescending))
    : found;
  const limit = state.number("rows") ?? PAGE;
  const headings = columns.map((column) => {
    const isSorted = column === by;
    const order = isSorted && !isDescending ? "down" : null;
    const link = {
      href: state.link({ sort: column.key, order }),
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
    const cells = columns.map((one) => h("td", { class: one.isNumber && "number" }, one.cell(run)));
    if (run.problem)
      cells.splice(
        2,
        cells.length,
        h("td", { colspan: columns.length - 2, class: "problem" }, run.problem),
      );
    return h("tr", {}, h("td", {}, tick(run)), cells);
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

/** Among the runs that have a config; those that take most values come first. @param {Run[]} found */
function differingKeys(found) {
  const configs = found.map((run) => run.config).filter((config) => Object.keys(config).length);
  return [...new Set(configs.flatMap(Object.keys))]
    .map((key) => ({ key, values: new Set(configs.map((one) => JSON.stringify(one[key]))).size }))
    .filter(({ values }) => values > 1)
    .sort((a, b) => b.values - a.values)
    .map(({ key }) => key);
}

/** @param {string} key @returns {Column} */
function settingColumn(key) {
  /** @param {Run} run */
  const value = (run) => (Object.hasOwn(run.config, key) ? run.config[key] : undefined);
  return {
    key: `config.${key}`,
    title: key,
    value,
    cell: (run) =>
      h(
        "span",
        { class: "setting mono", title: format.setting(value(run)) },
        format.setting(value(run)),
      ),
  };
}

/** What is missing or NaN comes last in either order. @param {unknown} a @param {unknown} b @param {boolean} isDescending */
function compare(a, b, isDescending) {
  const [lacksA, lacksB] = [a, b].map(
    (one) => one === null || one === undefined || Number.isNaN(one),
  );
  if (lacksA || lacksB) return Number(lacksA) - Number(lacksB);
  const order =
    typeof a === "number" && typeof b === "number"
      ? a - b
      : format.setting(a).localeCompare(format.setting(b), "en", { numeric: true });
  return isDescending ? -order : order;
}

/** @param {Run} run */
function tick({ name }) {
  const chosen = state.all("run");
  const isChosen = chosen.includes(name);
  const run = isChosen ? chosen.filter((other) => other !== name) : [...chosen, name];
  return h("input", {
    type: "checkbox",
    checked: isChosen,
    style: `accent-color:${runColor(name)}`,
    "aria-label": `Overlay ${name}`,
    "data-key": `tick ${name}`,
    onchange: () => state.set({ run, view: "runs" }),
  });
}

/** A selection within one run does not apply to another. @param {Run} run */
function nameCell({ name }) {
  const href = `#${state.merged({ view: "overview", run: name, theme: state.get("theme") })}`;
  return h("a", { href, "data-key": `open ${name}` }, name);
}

/** @param {Run} run */
function stateCell(run) {
  return [
    h("span", { class: `badge ${run.state}` }, run.imported_from ?? run.state),
    run.damaged > 0 && h("span", { class: "badge warning" }, "damaged"),
  ];
}
