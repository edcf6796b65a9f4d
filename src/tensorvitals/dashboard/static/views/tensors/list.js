// A step's tensors. Only the rows in sight are elements, since there may be thousands.

import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";

const LONGEST_NAME = 32;

/**
 * @typedef {object} Tensor
 * @property {string} name
 * @property {string} signal
 * @property {number} slot
 * @property {number} call
 * @property {string} mode
 * @property {string | null} dtype
 * @property {number[] | null} shape
 * @property {string | null} missing
 */

const [ROW_HEIGHT, SPARE_ROWS] = [24, 10];

export function tensorList() {
  const sheet = h("div", { class: "sheet", role: "presentation" });
  const role = { role: "listbox", tabindex: 0, "aria-label": "Saved tensors" };
  const scroller = h("div", { class: "scrolls", ...role, onscroll: render, onkeydown }, sheet);
  const total = h("h2");
  /** @type {Tensor[]} */
  let tensors = [];
  let chosen = -1;

  function render() {
    const first = Math.max(Math.floor(scroller.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const inSight = tensors.slice(first, first + innerHeight / ROW_HEIGHT + 2 * SPARE_ROWS);
    fill(
      sheet,
      inSight.map((tensor, at) => row(tensor, first + at)),
    );
  }

  /** @param {Tensor} tensor @param {number} at */
  function row(tensor, at) {
    return h(
      "div",
      {
        id: `tensor-${at}`,
        role: "option",
        "aria-selected": String(at === chosen),
        style: `top:${at * ROW_HEIGHT}px`,
        title: `${format.layer(tensor.name)} ${kindOf(tensor)}, ${formOf(tensor)}`,
        onclick: () => choose(tensor),
      },
      h(
        "span",
        { class: "name", title: tensor.name },
        h("bdi", {}, format.shortName(format.layer(tensor.name), LONGEST_NAME)),
      ),
      h("span", { class: "faint" }, kindOf(tensor)),
      h(
        "span",
        { class: "faint shape" },
        tensor.missing ? "not saved" : tensor.shape?.join("×") || "scalar",
      ),
    );
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const moves = {
      ArrowUp: -1,
      ArrowDown: 1,
      PageUp: -20,
      PageDown: 20,
      Home: -Infinity,
      End: Infinity,
    };
    const move = new Map(Object.entries(moves)).get(event.key);
    if (!move || !tensors.length) return;
    event.preventDefault();
    chosen = Math.min(Math.max(chosen + move, 0), tensors.length - 1);
    choose(tensors[chosen]);
  }

  let revealed = "";
  return {
    element: h("section", { class: "card list" }, total, scroller),
    /** @param {Tensor[]} passing @param {number} count @param {Tensor | undefined} tensor */
    draw(passing, count, tensor) {
      [tensors, chosen] = [passing, tensor ? passing.indexOf(tensor) : -1];
      const shownOf = passing.length < count ? `${format.count(passing.length)} of ` : "";
      total.textContent = shownOf + format.counted(count, "tensor");
      sheet.style.height = `${passing.length * ROW_HEIGHT}px`;
      scroller.setAttribute("aria-activedescendant", chosen < 0 ? "" : `tensor-${chosen}`);
      const [top, room] = [chosen * ROW_HEIGHT, scroller.clientHeight - ROW_HEIGHT];
      const isHidden = top < scroller.scrollTop || top > scroller.scrollTop + room;
      if (isHidden && revealed !== `${chosen}/${passing.length}`)
        scroller.scrollTop = top - room / 2;
      revealed = `${chosen}/${passing.length}`;
      render();
    },
  };
}

/**
 * The state's layer, in the state's signal if it was saved. With no layer, the culprit or the first.
 * If only one signal is listed, it is of that signal: the layer's own, its parameter's or module's,
 * or else the first.
 * @param {Tensor[]} all @param {Tensor[]} passing @param {string | null} culprit @param {string} only
 */
export function chosenAmong(all, passing, culprit, only) {
  const layer = state.get("layer");
  const name = layer ?? culprit;
  const named = all.filter((one) => one.name === name);
  const ofSignal = named.filter((one) => one.signal === (only || state.get("signal") || "output"));
  const exact = ofSignal.find((one) => whichOf(one) === state.get("tensors.which"));
  if (ofSignal.length) return exact ?? ofSignal[0];
  if (!named.length && layer !== null) return undefined;
  if (!only) return named[0] ?? passing[0];
  const family = [name, parentOf(name ?? "")];
  const relative =
    passing.find((one) => parentOf(one.name) === name) ??
    passing.find((one) => family.includes(one.name)) ??
    passing.find((one) => family.includes(parentOf(one.name)));
  return relative ?? passing[0];
}

/** @param {string} name */
function parentOf(name) {
  return name.split(".").slice(0, -1).join(".");
}

/** @param {Tensor} tensor */
export function kindOf({ signal, slot, call, mode }) {
  const words = [
    slot ? `${signal}:${slot}` : signal,
    call && `call ${call}`,
    mode !== "train" && mode,
  ];
  return words.filter(Boolean).join(", ");
}

/** @param {Tensor} tensor */
export function formOf({ dtype, shape }) {
  return `${dtype ?? ""}${shape ? `[${shape.join(", ")}]` : ""}`;
}

/** @param {Tensor} tensor */
function choose(tensor) {
  const { name: layer, signal } = tensor;
  state.set({ layer, signal, "tensors.which": whichOf(tensor), "tensors.window": null });
}

/** @param {Tensor} tensor */
function whichOf({ slot, call, mode }) {
  return slot || call || mode !== "train" ? `${mode}-${slot}-${call}` : null;
}
