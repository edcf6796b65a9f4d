// One sample, large, in a dialog: its pictures, each layer of its explanation, and all its fields.

import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { facts, frame, verdict } from "./tile.js";

const KEY = "samples.open";

export function viewer() {
  /** @type {{position: number, count: number} | null} */
  let shown = null;
  /** @param {number} by */
  function move(by) {
    const position = (state.number(KEY) ?? 0) + by;
    if (shown && position >= 0 && position < shown.count) state.set({ [KEY]: position });
  }
  const [heading, body] = [h("h2"), h("div", { class: "sample" })];
  /** @param {string} text @param {() => void} onclick */
  const button = (text, onclick) => h("button", { type: "button", onclick }, text);
  const close = button("Close", () => dialog.close());
  close.autofocus = true;
  const turns = [button("Previous sample", () => move(-1)), button("Next sample", () => move(1))];
  /** @type {HTMLDialogElement} */
  const dialog = h(
    "dialog",
    {
      "aria-label": "Sample",
      onclose: () => state.set({ [KEY]: null }),
      onclick: (/** @type {Event} */ event) => event.target === dialog && dialog.close(),
      onkeydown: (/** @type {KeyboardEvent} */ { key, altKey }) =>
        altKey || move({ ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0),
    },
    h(
      "div",
      { class: "card stack" },
      h("div", { class: "toolbar" }, heading, h("span", { class: "control push" }, turns, close)),
      body,
    ),
  );
  return {
    element: dialog,
    /** The position of the open sample. */
    position: () => shown?.position ?? null,
    hide() {
      shown = null;
      dialog.close();
      state.set({ [KEY]: null });
    },
    /** @param {import("./tile.js").Row} row @param {number} position @param {number} count @param {string} sort */
    show(row, position, count, sort) {
      shown = { position, count };
      const { pictures, explanation } = row;
      const layers = pictures.length ? (explanation?.layers ?? []) : [];
      const figures = [
        ...pictures.map((one) => {
          const size = h("span", { class: "faint" }, ` ${one.width}×${one.height}`);
          return h("figure", {}, frame(one), h("figcaption", {}, one.field, size));
        }),
        ...layers.map((layer) =>
          h("figure", {}, frame(pictures[0], layer), explanation && verdict(explanation, layer)),
        ),
      ];
      fill(heading, `Sample ${format.count(position + 1)} of ${format.count(count)}`);
      fill(
        body,
        figures.length > 0 && h("div", { class: "pictures" }, figures),
        h(
          "div",
          { class: "stack" },
          explanation && !layers.length && verdict(explanation),
          facts(row, sort, []),
        ),
      );
      if (!dialog.open) dialog.showModal();
    },
  };
}
