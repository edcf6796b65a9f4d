// A gallery of a run's samples, by category and by worst loss, with their explanations.

import { ask, asker, Empty } from "../api.js";
import { choice, toggle } from "../controls.js";
import { fill, h, notice } from "../dom.js";
import * as format from "../format.js";
import * as state from "../state.js";
import { tile } from "./samples/tile.js";
import { viewer } from "./samples/viewer.js";

/**
 * @typedef {object} Page
 * @property {{numbers: string[], categories: string[]}} fields
 * @property {string} stamp
 * @property {number} page
 * @property {string[]} steps
 * @property {{step: string, by: string, sort: string, category: string}} chosen
 * @property {{key: string, name: string, count: number}[]} categories
 * @property {number} category_count
 * @property {number} count
 * @property {number} page_size
 * @property {import("./samples/tile.js").Row[]} rows
 */

const ASKED = ["step", "by", "sort", "lowest", "category", "page"];
const FIRST_PAGE = { "samples.page": null };
const ALL = { ...FIRST_PAGE, "samples.category": null };
const NONE = 'Keep samples with `run.log_samples("val", image=x, label=y, loss=losses)`.';

/** @type {import("../views.js").Open} */
export function open(root) {
  const [askNames, askPage] = [asker("samples/names"), asker("samples/page")];
  const name = choice("Samples", "samples.name", ALL);
  const step = choice("Step", "samples.step", FIRST_PAGE);
  const by = choice("Group by", "samples.by", ALL);
  const sort = choice("Sort by", "samples.sort", FIRST_PAGE);
  const lowest = toggle("Lowest first", "samples.lowest", FIRST_PAGE);
  const boxes = choice("Boxes", "samples.boxes");
  const pager = h("div", { class: "control push" });
  const controls = [name, step, by, sort, lowest, boxes].map((one) => one.element);
  const side = h("section", { class: "card categories", "aria-label": "Categories" });
  const gallery = h("div", { class: "gallery" });
  const large = viewer();
  root.append(
    h("div", { class: "toolbar" }, controls, pager),
    h("div", { class: "body" }, side, gallery),
    large.element,
  );
  let [drawn, pageStamp] = ["", ""];

  /** The open sample stays as it is, though a live run puts others in its place. @param {state.Values} asked @param {Page} listed */
  async function showOpened(asked, { stamp, count, chosen }) {
    const [position, before] = [state.number("samples.open"), large.position()];
    if (position === before) return;
    /** @type {import("./samples/tile.js").Row | null} */
    const row = position === null ? null : await ask("samples/one", { ...asked, stamp, position });
    if (row && position !== null) return large.show(row, position, count, chosen.sort);
    large.hide();
    const link = gallery.querySelector(`[data-key="sample ${before}"]`);
    if (link instanceof HTMLElement) link.focus();
  }

  return async (stamp) => {
    /** @type {string[]} */
    const names = await askNames({ run: state.run() }, stamp);
    root.hidden = !names.length;
    if (!names.length) throw new Empty(`This run has none. ${NONE}`);
    const keys = Object.fromEntries(ASKED.map((key) => [key, state.get(`samples.${key}`)]));
    const asked = { run: state.run(), name: name.sync(names), ...keys };
    // The order is not changed under an open sample, so that the arrows lead to its neighbours.
    if (large.position() === null || state.get("samples.open") === null) pageStamp = stamp;
    /** @type {Page} */
    const page = await askPage(asked, pageStamp);
    const { fields, chosen, rows } = page;
    step.sync(page.steps, chosen.step);
    by.sync([["", "nothing"], ...fields.categories], chosen.by);
    sort.sync([["", "as logged"], ...fields.numbers], chosen.sort);
    lowest.sync();
    lowest.element.hidden = !chosen.sort;
    const depth = Math.max(0, ...rows.map((row) => row.explanation?.layers.length ?? 0));
    const layer = boxes.sync(layerOptions(depth));
    boxes.element.hidden = !depth;
    side.hidden = !chosen.by;
    fill(side, categories(page));
    fill(pager, pages(page));
    gallery.classList.toggle("large", depth > 0 || rows.some((row) => !row.pictures.length));
    const picture = JSON.stringify([rows, location.hash]);
    if (picture !== drawn) {
      drawn = picture;
      const first = page.page * page.page_size;
      const tiles = rows.map((row, at) => tile(row, first + at, { sort: chosen.sort, layer }));
      fill(gallery, tiles.length ? tiles : notice("None of these samples was kept."));
    }
    await showOpened(asked, page);
  };
}

/** @param {number} depth @returns {[string, string][]} */
function layerOptions(depth) {
  /** @type {[string, string][]} */
  const layers = Array.from({ length: depth }, (_, at) => [String(at), `layer ${at + 1}`]);
  return [["finest", "finest"], ...layers, ["none", "none"]];
}

/** @param {Page} page */
function categories({ categories, category_count, chosen }) {
  const most = Math.max(...categories.map((one) => one.count));
  /** @param {string} key @param {string} text @param {number} [count] */
  const link = (key, text, count) =>
    h(
      "a",
      {
        href: state.link({ ...FIRST_PAGE, "samples.category": key || null }),
        "aria-current": key === chosen.category && "true",
        "data-key": `category ${key}`,
        style: `--fraction:${(100 * (count ?? 0)) / most}%`,
      },
      h("span", {}, text),
      count !== undefined && h("span", { class: "faint" }, format.count(count)),
    );
  const rest = category_count - categories.length;
  return [
    link("", "all"),
    ...categories.map((one) => link(one.key, one.name, one.count)),
    rest > 0 && h("p", { class: "faint" }, `and ${format.count(rest)} rarer ones`),
  ];
}

/** @param {Page} page */
function pages({ page, count, page_size, rows }) {
  const first = page * page_size;
  /** @param {string} text @param {number} to @param {boolean} disabled */
  const turn = (text, to, disabled) => {
    const onclick = () => state.set({ "samples.page": to || null }, { push: true });
    return h("button", { type: "button", "data-key": text, disabled, onclick }, text);
  };
  if (count <= page_size) return format.counted(count, "sample");
  return [
    `${format.count(first + 1)}–${format.count(first + rows.length)} of ${format.count(count)}`,
    turn("Previous", page - 1, page === 0),
    turn("Next", page + 1, first + page_size >= count),
  ];
}
