// The audit's checklist, and one example as the loss sees it.

import { ask } from "../../api.js";
import { fill, h, notice, withCode } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";

/** @typedef {import("./types.js").Report} Report */
/** @typedef {import("./types.js").Example} Example */

const BADGES = { failed: "error", note: "warning", passed: "finished", "not applicable": "" };
/** @type {Record<string, string>} */
const STATES = { s: "supervised", m: "masked", p: "padded", b: "padded but supervised" };
const LEAST_FULL_LOSS = 5; // gets the darkest shade, unless the example has a greater one
const SHOWN_PADDING = 3;

/** @param {Report} report */
export function checklist({ checks }) {
  const order = Object.keys(BADGES);
  const rows = checks
    .toSorted((a, b) => order.indexOf(a.status) - order.indexOf(b.status))
    .map(({ kind, status, details }) =>
      h(
        "tr",
        {},
        h("td", {}, h("span", { class: `badge ${BADGES[status]}` }, status)),
        h("th", { scope: "row", class: "mono" }, kind),
        h("td", { class: status === "not applicable" && "faint" }, withCode(details.join("; "))),
      ),
    );
  const hint = "Some experiments did not run. Run `tensorvitals audit SCRIPT ARGS`.";
  return (
    rows.length > 0 &&
    h(
      "section",
      { class: "card checklist" },
      h("h2", {}, "Audit"),
      h("table", {}, h("tbody", {}, rows)),
      checks.some((check) => check.needs_command) && h("p", {}, withCode(hint)),
    )
  );
}

export function exampleCard() {
  const element = h("section", { class: "card example", hidden: true, tabindex: -1 });
  let shown = "";
  return {
    element,
    async update() {
      try {
        /** @type {Example | null} */
        const example = await ask("overview/example", { run: state.run() });
        element.hidden = !example;
        if (example && shown !== JSON.stringify(example)) {
          const isUnscrolled = !element.querySelector(".tokens")?.scrollTop;
          fill(element, contents(example));
          if (isUnscrolled) reveal(element, example.labelled.indexOf("1"));
        }
        shown = JSON.stringify(example);
      } catch (error) {
        element.hidden = false;
        shown = "";
        fill(element, notice(error));
      }
    },
  };
}

/** Scroll past a long prompt, so that the first label is seen. @param {HTMLElement} card @param {number} at */
function reveal(card, at) {
  const list = card.querySelector(".tokens");
  const cell = list?.children[at];
  if (!list || !cell) return;
  const depth = cell.getBoundingClientRect().bottom - list.getBoundingClientRect().top;
  list.scrollTop = depth - list.clientHeight / 2;
}

/** @param {Example} example */
function contents(example) {
  const { step, first, length, states, pieces, losses } = example;
  const known = losses.filter((loss) => loss !== null).map(Number);
  const full = Math.max(LEAST_FULL_LOSS, ...known.filter(Number.isFinite));
  // Padding at the end is cut short, unless the loss reads it.
  const used = Math.max(states.replace(/p+$/, "").length, example.labelled.lastIndexOf("1") + 1);
  const count = Math.min(used + SHOWN_PADDING, states.length);
  const mean = known.reduce((sum, loss) => sum + loss, 0) / known.length;
  const facts = [
    `step ${format.count(step)}`,
    states.length < length
      ? `tokens ${first}–${first + states.length - 1} of ${format.count(length)}`
      : format.counted(length, "token"),
    known.length ? `mean loss ${format.number(mean, 3)}` : "this loss does not show each token's",
  ];
  const key = Object.entries(STATES)
    .filter(([letter]) => states.includes(letter))
    .map(([letter, name]) => h("span", {}, h("i", { class: `state-${letter}` }), name));
  const help =
    "Each cell has the input token, the label that its position predicts, and that loss.";
  const privacy =
    "These are positions. For the text, run `tensorvitals audit --keep-example SCRIPT ARGS`.";
  return [
    h(
      "div",
      { class: "toolbar" },
      h("h2", {}, "One example, as the loss sees it"),
      h("span", { class: "faint" }, facts.join(" · ")),
      h("span", { class: "key faint push" }, key),
    ),
    !pieces && h("p", {}, withCode(privacy)),
    h(
      "ol",
      { class: "tokens scrolls", tabindex: 0, "aria-label": "Tokens" },
      Array.from({ length: count }, (_, at) => token(example, at, full)),
      count < states.length && h("li", { class: "faint" }, `+${states.length - count} padded`),
    ),
    h("p", { class: "faint" }, help),
  ];
}

/** @param {Example} example @param {number} at @param {number} full */
function token({ first, offset, states, labelled, losses, pieces, labels }, at, full) {
  const position = first + at;
  const hidden = offset === null ? "class" : `#${position + offset}`;
  const label = labelled[at] === "1" ? visible(labels?.[at] ?? hidden) : null;
  const loss = losses[at] === null ? null : Number(losses[at]);
  const share = loss === null ? 0 : Number.isFinite(loss) ? loss / full : 1;
  const about = [`position ${position}`, STATES[states[at]], label === null && "no label"];
  return h(
    "li",
    { title: about.filter(Boolean).join(", ") },
    h("b", { class: `state-${states[at]}` }, visible(pieces?.[at] ?? `#${position}`)),
    h("span", { class: "label" }, label ?? "–"),
    h(
      "span",
      { class: "loss", style: `--share:${(55 * share).toFixed(0)}%` },
      loss === null ? "–" : Number.isFinite(loss) ? loss.toFixed(2) : format.number(loss),
    ),
  );
}

/** @param {string} text */
function visible(text) {
  return text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "∅";
}
