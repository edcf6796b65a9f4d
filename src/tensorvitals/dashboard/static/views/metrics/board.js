// Lays the cards out in sections, and draws only those on screen.

import { fill, h, notice } from "../../dom.js";
import * as state from "../../state.js";
import { mediaCard } from "./media-card.js";
import { scalarCard } from "./scalar-card.js";

/** @typedef {import("./catalog.js").Entry} Entry */

/**
 * @typedef {object} Settings
 * @property {import("./catalog.js").Catalog} catalog
 * @property {import("./catalog.js").RunMark[]} marks
 * @property {import("../../curve/cursor.js").Axis} axis
 * @property {(number | null)[]} zoom
 * @property {string | undefined} rank
 * @property {number} smoothing
 * @property {boolean} log
 * @property {boolean} isDark
 */

/**
 * @typedef {object} Content What a card holds. `draw` does nothing if nothing has changed.
 * @property {HTMLElement} body
 * @property {HTMLElement} tools
 * @property {(entry: Entry, settings: Settings, height: number) => Promise<void>} draw
 */

const AHEAD_PX = 100;
const [HEIGHT, WIDE_HEIGHT] = [190, 420];
// No name's first part has a slash, so these cannot clash with one.
const [LOSSES, UNGROUPED] = ["/losses", "/other"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function board() {
  const element = h("div", { class: "stack" });
  /** @type {Map<string, ReturnType<typeof card>>} */
  let cards = new Map();
  /** @type {Map<string, ReturnType<typeof section>>} */
  let sections = new Map();
  let layout = "";
  /** @type {Settings} */
  let latest;
  const drawVisible = () => Promise.all([...cards.values()].map((one) => one.draw(latest)));
  const watcher = new IntersectionObserver(drawVisible, { rootMargin: `${AHEAD_PX}px` });

  /** @param {Entry[]} entries */
  function arrange(entries) {
    cards = new Map(entries.map((entry) => [idOf(entry), cards.get(idOf(entry)) ?? card(entry)]));
    /** @type {Map<string, HTMLElement[]>} */
    const groups = new Map();
    for (const one of cards.values()) {
      const group = groupOf(one.entry);
      groups.set(group, [...(groups.get(group) ?? []), one.element]);
    }
    sections = new Map(
      [...groups.keys()].map((group) => [group, sections.get(group) ?? section(group)]),
    );
    for (const [group, members] of groups) sections.get(group)?.show(members);
    setChildren(
      element,
      [...sections.values()].map((one) => one.element),
    );
    watcher.disconnect();
    for (const one of cards.values()) watcher.observe(one.element);
  }

  return {
    element,
    /** @param {Entry[]} entries @param {Settings} settings */
    async show(entries, settings) {
      latest = settings;
      const ids = JSON.stringify(entries.map(idOf));
      if (layout !== ids) arrange(entries.toSorted(inOrder));
      layout = ids;
      for (const entry of entries) cards.get(idOf(entry))?.sync(entry);
      for (const [group, one] of sections) one.element.open = !state.all("folded").includes(group);
      await drawVisible();
    },
  };
}

/**
 * Add and remove children, but move none: that would end a drag or take the focus from it.
 * @param {HTMLElement} parent @param {HTMLElement[]} children
 */
function setChildren(parent, children) {
  const kept = new Set(/** @type {Element[]} */ (children));
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  for (const [at, child] of children.entries()) {
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
  }
}

/** @param {string} group */
function section(group) {
  const [count, grid] = [h("span", { class: "faint" }), h("div", { class: "cards" })];
  const title = { [LOSSES]: "Losses", [UNGROUPED]: "Ungrouped" };
  /** @param {Event} event */
  const onclick = (event) => {
    event.preventDefault();
    flip("folded", group);
  };
  const summary = h(
    "summary",
    { onclick, "data-key": `section ${group}` },
    h("h2", {}, group === LOSSES || group === UNGROUPED ? title[group] : group),
    count,
  );
  return {
    element: h("details", { class: group === LOSSES && "losses" }, summary, grid),
    /** @param {HTMLElement[]} members */
    show(members) {
      fill(count, members.length);
      setChildren(grid, members);
    },
  };
}

/** @param {Entry} entry */
function card(entry) {
  const id = idOf(entry);
  const widen = h(
    "button",
    {
      type: "button",
      class: "quiet",
      "aria-label": `Enlarge ${entry.name}`,
      title: "Enlarge",
      onclick: () => flip("wide", id),
    },
    "⤢",
  );
  const title = h("div", { class: "title" }, h("h3", { title: entry.name }, entry.name), widen);
  const failure = h("div");
  const element = h("article", { class: "card", "aria-label": entry.name }, title, failure);
  /** @type {Content | undefined} */
  let content;
  let queue = Promise.resolve();
  let turns = 0;

  function isOnScreen() {
    if (!element.closest("details")?.open) return false;
    const { top, bottom, width } = element.getBoundingClientRect();
    return width > 0 && bottom >= -AHEAD_PX && top <= innerHeight + AHEAD_PX;
  }

  /** @param {Settings} settings */
  async function drawNow(settings) {
    if (!content) {
      content = entry.kind === "scalar" ? scalarCard() : mediaCard(entry);
      widen.before(content.tools);
      element.append(content.body);
    }
    try {
      content.body.hidden = false;
      await content.draw(entry, settings, element.matches(".wide") ? WIDE_HEIGHT : HEIGHT);
      fill(failure);
    } catch (error) {
      content.body.hidden = true;
      fill(failure, notice(error));
    }
  }

  return {
    element,
    entry,
    /** @param {Entry} newer */
    sync(newer) {
      entry = newer;
      widen.ariaPressed = String(element.classList.toggle("wide", state.all("wide").includes(id)));
    },
    /** One draw runs at a time, and only the latest waiting one is kept. @param {Settings} settings */
    draw(settings) {
      const turn = ++turns;
      if (isOnScreen()) queue = queue.then(() => (turn === turns ? drawNow(settings) : undefined));
      return queue;
    },
  };
}

/** @param {string} key @param {string} value */
function flip(key, value) {
  const all = state.all(key);
  state.set({ [key]: all.includes(value) ? all.filter((one) => one !== value) : [...all, value] });
}

/** @param {Entry} entry */
function idOf({ name, kind }) {
  return `${kind} ${name}`;
}

/** @param {Entry} entry */
function groupOf({ name, isLoss }) {
  if (isLoss) return LOSSES;
  return name.indexOf("/") > 0 ? name.split("/")[0] : UNGROUPED;
}

/** @param {Entry} a @param {Entry} b */
function inOrder(a, b) {
  /** @param {Entry} entry */
  const place = (entry) =>
    [LOSSES, UNGROUPED].indexOf(groupOf(entry)) + 1 || (groupOf(entry) === "system" ? 4 : 3);
  const mediaLast = Number(a.kind !== "scalar") - Number(b.kind !== "scalar");
  return (
    place(a) - place(b) || byName(groupOf(a), groupOf(b)) || mediaLast || byName(a.name, b.name)
  );
}
