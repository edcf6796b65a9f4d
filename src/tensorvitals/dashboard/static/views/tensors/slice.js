// Which plane of a tensor is shown, as the state has it, and the controls that change that.

import { fill, h } from "../../dom.js";
import * as state from "../../state.js";

/** @typedef {{shape: number[], rows: number | null, columns: number | null, at: number[]}} Slice */

const [AXES, AT, WINDOW] = ["tensors.axes", "tensors.at", "tensors.window"];
const [FEWEST_CELLS, ZOOM] = [8, 4];

/** Settings that do not fit this shape, as after a change of tensor, are reset. @param {number[]} shape @returns {Slice} */
export function sliceOf(shape) {
  const axes = [...shape.keys()];
  const long = axes.filter((axis) => shape[axis] > 1);
  const asked = integers(AXES);
  const fits =
    asked.length === 2 && asked[0] !== asked[1] && asked.every((axis) => axes.includes(axis));
  const shown = fits ? asked : (long.length > 1 ? long : axes).slice(-2);
  const index = integers(AT).length === shape.length ? integers(AT) : [];
  const at = shape.map((size, axis) => Math.min(index[axis] ?? 0, size - 1));
  return { shape, rows: shown.at(-2) ?? null, columns: shown.at(-1) ?? null, at };
}

export function hasIndex() {
  return state.get(AT) !== null;
}

/** The part of the plane that is zoomed in on. Its ends are not included. */
export function windowAsked() {
  const [top, bottom, left, right] = integers(WINDOW);
  return { top, bottom, left, right };
}

/** The index of a place in the plane. @param {Slice} slice @param {number} row @param {number} column */
export function indexAt({ rows, columns, at }, row, column) {
  return at.map((index, axis) => (axis === rows ? row : axis === columns ? column : index));
}

/** The row and column of an index. @param {Slice} slice @param {number[]} at */
export function placeOf({ rows, columns }, at) {
  return [rows, columns].map((axis) => (axis === null ? 0 : at[axis]));
}

/** @param {number[]} at @param {number[] | null} [window] Without one, it stays as it is. */
export function goTo(at, window) {
  state.set({ [AT]: at.join(), ...(window !== undefined && { [WINDOW]: window?.join() }) });
}

/** Go to an index. If it lies outside the zoom, the zoom moves there too. @param {Slice} slice @param {number[]} at */
export function reveal(slice, at) {
  const window = integers(WINDOW);
  const isOutside = window.length === 4 && !isInside(placeOf(slice, at), window);
  goTo(at, isOutside ? zoomed(slice, at, window, 0) : undefined);
}

/** @param {number[]} place A row and a column. @param {number[]} window */
export function isInside([row, column], [top, bottom, left, right]) {
  return row >= top && row < bottom && column >= left && column < right;
}

/**
 * A window around `at`, smaller than the given one for 1, larger for -1, and as large for 0.
 * @param {Slice} slice @param {number[]} at @param {number[]} window @param {number} direction
 */
export function zoomed(slice, at, [top, bottom, left, right], direction) {
  const sizes = [slice.rows, slice.columns].map((axis) => (axis === null ? 1 : slice.shape[axis]));
  const spans = [bottom - top, right - left];
  const window = placeOf(slice, at).flatMap((middle, side) => {
    const least = Math.min(FEWEST_CELLS, spans[side]);
    const span = Math.min(Math.max(Math.ceil(spans[side] / ZOOM ** direction), least), sizes[side]);
    const start = Math.min(Math.max(middle - Math.floor(span / 2), 0), sizes[side] - span);
    return [start, start + span];
  });
  return window.join() === [0, sizes[0], 0, sizes[1]].join() ? null : window;
}

export function sliceControls() {
  const element = h("div", { class: "toolbar" });
  let built = "";
  /** @type {EventTarget | null} The input whose text has been edited, but not yet entered. */
  let typing = null;
  element.addEventListener("input", (event) => {
    typing = event.target;
  });
  for (const type of ["change", "focusout"]) {
    element.addEventListener(type, () => {
      typing = null;
    });
  }

  /** @param {Slice} slice @param {"rows" | "columns"} side @param {string} label */
  function axisPicker({ shape, rows, columns }, side, label) {
    const [own, other] = side === "rows" ? [rows, columns] : [columns, rows];
    const onchange = () => {
      const pair = [+select.value, +select.value === other ? own : other];
      state.set({ [AXES]: (side === "rows" ? pair : pair.reverse()).join(), [WINDOW]: null });
    };
    const options = shape.map((size, axis) =>
      h("option", { value: axis, selected: axis === own }, `axis ${axis} (${size})`),
    );
    const select = h("select", { "aria-label": label, "data-key": label, onchange }, options);
    return h("label", { class: "control" }, label, select);
  }

  /** @param {number[]} shape @param {number} axis */
  function indexInput(shape, axis) {
    const onchange = () => {
      const index = Math.min(Math.max(Math.round(+input.value), 0), shape[axis] - 1);
      input.value = String(index);
      const slice = sliceOf(shape);
      reveal(slice, slice.at.with(axis, index));
    };
    const named = { "aria-label": `Index of axis ${axis}`, "data-key": `axis ${axis}` };
    const input = h("input", { type: "number", min: 0, max: shape[axis] - 1, ...named, onchange });
    input.style.width = `${String(shape[axis]).length + 6}ch`;
    return input;
  }

  return {
    element,
    /** @param {Slice} slice */
    draw(slice) {
      const { shape, rows, columns } = slice;
      // The state may be ahead of the picture, and must not be undone under an arrow key.
      const { at } = sliceOf(shape);
      if (built !== JSON.stringify([shape, rows, columns])) {
        built = JSON.stringify([shape, rows, columns]);
        const inputs = shape.map((_, axis) => indexInput(shape, axis));
        fill(
          element,
          rows !== null && [
            axisPicker(slice, "rows", "Rows"),
            axisPicker(slice, "columns", "Columns"),
          ],
          inputs.length > 0 && h("span", { class: "control" }, "Index", inputs),
        );
      }
      for (const [axis, input] of element.querySelectorAll("input").entries()) {
        if (input !== typing) input.value = String(at[axis]);
        input.classList.toggle("shown", axis === rows || axis === columns);
      }
    },
  };
}

/** @param {string} key */
function integers(key) {
  const text = state.get(key) ?? "";
  return /^\d{1,15}(,\d{1,15})*$/.test(text) ? text.split(",").map(Number) : [];
}
