// The zoom and the cursor that all line charts share, by pointer and by keyboard.

import { h } from "../dom.js";
import * as state from "../state.js";
import { withinRuns } from "../timeline.js";

/** @typedef {"step" | "time"} Axis Time is in seconds from the start of the run. */
/**
 * @typedef {object} Frame What a chart shows now.
 * @property {Axis} axis
 * @property {[number, number]} range
 * @property {number[]} xs
 * @property {string[]} runs
 * @property {(x: number, height: number) => number | null} pointAt The x of the point under the pointer.
 */

const KEYS = { step: ["from", "to"], time: ["since", "until"] };
const LEAST_DRAG_PX = 5;
const MOVED = "cursormoved";

export const HELP =
  "Drag, or press + and -, to zoom. Double-click, 0 or Escape resets. Arrows move the cursor, and with Shift the chart.";

/** @param {Axis} axis @returns {(number | null)[]} */
export function zoomOf(axis) {
  const [from, to] = KEYS[axis].map(state.number);
  return from !== null && to !== null && from > to ? [to, from] : [from, to];
}

/** @param {Axis} axis @param {number} from @param {number} to */
function zoom(axis, from, to) {
  const grain = axis === "step" ? 1 : 1000;
  const [first, last] = [Math.floor(from * grain) / grain, Math.ceil(to * grain) / grain];
  state.set({ [KEYS[axis][0]]: first, [KEYS[axis][1]]: last }, { push: true });
}

/** @param {Axis} axis */
export function resetZoom(axis) {
  state.set({ [KEYS[axis][0]]: null, [KEYS[axis][1]]: null }, { push: true });
}

/** Return the index of the value that is nearest, or -1. @param {number[]} xs @param {number} x */
export function nearest(xs, x) {
  let best = xs.length ? 0 : -1;
  for (let index = 1; index < xs.length; index++) {
    if (Math.abs(xs[index] - x) < Math.abs(xs[best] - x)) best = index;
  }
  return best;
}

/** @type {{x: number | null, owner: Element} | undefined} */
let moved;

/** A chart that is removed gets no `pointerleave`, so its cursor is dropped here. */
function cursorAt() {
  return moved?.owner.isConnected ? moved.x : null;
}

/**
 * Return the element that lies over a chart's plotting area, and a function to call after a redraw.
 * @param {() => Frame} frame
 * @param {(x: number | null) => void} onCursor
 */
export function sensitiveArea(frame, onCursor) {
  const band = h("div", { class: "curve-band", hidden: true });
  const area = h("div", { class: "curve-area", tabindex: 0, role: "group" }, band);
  /** @type {number | null} */
  let grabbed = null;
  /** @type {PointerEvent | null} The last move, while the cursor follows the pointer. */
  let pointer = null;

  /** Dispatched through the DOM, so that no list keeps removed charts alive. @param {number | null} x */
  function moveCursor(x) {
    pointer = null;
    moved = { x, owner: area };
    for (const one of document.querySelectorAll(".curve-area")) one.dispatchEvent(new Event(MOVED));
  }
  /** @param {PointerEvent} event */
  function follow(event) {
    const { bottom, height } = area.getBoundingClientRect();
    moveCursor(frame().pointAt(valueAt(fractionAt(event)), (bottom - event.clientY) / height));
    pointer = event;
  }
  /** @param {PointerEvent} event */
  function fractionAt(event) {
    const { left, width } = area.getBoundingClientRect();
    return Math.min(Math.max((event.clientX - left) / width, 0), 1);
  }
  /** @param {number} fraction */
  function valueAt(fraction) {
    const [low, high] = frame().range;
    return low + fraction * (high - low);
  }
  function letGo() {
    grabbed = null;
    band.hidden = true;
  }

  area.addEventListener(MOVED, () => onCursor(cursorAt()));
  area.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || event.target !== area) return;
    grabbed = fractionAt(event);
    area.setPointerCapture(event.pointerId);
  });
  area.addEventListener("pointermove", (event) => {
    follow(event);
    if (grabbed === null) return;
    const fraction = fractionAt(event);
    band.hidden = false;
    band.style.left = `${100 * Math.min(fraction, grabbed)}%`;
    band.style.width = `${100 * Math.abs(fraction - grabbed)}%`;
  });
  area.addEventListener("pointerup", (event) => {
    const ends = [fractionAt(event), grabbed ?? fractionAt(event)].sort((a, b) => a - b);
    letGo();
    if ((ends[1] - ends[0]) * area.clientWidth < LEAST_DRAG_PX) return;
    zoom(frame().axis, valueAt(ends[0]), valueAt(ends[1]));
  });
  area.addEventListener("pointercancel", letGo);
  area.addEventListener("pointerleave", () => moveCursor(null));
  area.addEventListener("blur", () => moved?.owner === area && !pointer && moveCursor(null));
  area.addEventListener("dblclick", () => resetZoom(frame().axis));
  area.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (obey(event, frame(), moveCursor)) event.preventDefault();
  });
  // As a live run grows, another step comes to lie under a pointer that is at rest.
  const restoreCursor = () =>
    pointer && moved?.owner === area ? follow(pointer) : onCursor(cursorAt());
  return { area, restoreCursor };
}

/**
 * Return whether the key was handled.
 * @param {KeyboardEvent} event @param {Frame} frame @param {(x: number | null) => void} moveCursor
 */
function obey({ key, shiftKey }, { axis, range, xs, runs }, moveCursor) {
  // Read from the state, since keys can come faster than charts are drawn.
  const ends = zoomOf(axis);
  const [low, high] = ends.map((end, index) => end ?? range[index]);
  const cursor = cursorAt();
  const middle = cursor !== null && cursor >= low && cursor <= high ? cursor : (low + high) / 2;
  const way = { ArrowLeft: -1, ArrowRight: 1 }[key];
  /** @param {number} from @param {number} to */
  function moveWithinRuns(from, to) {
    const [first, last] = withinRuns(from, to, runs, axis);
    if (first === null || last === null || ends.every((end) => end === null)) resetZoom(axis);
    else zoom(axis, first, last);
  }
  if (key === "Escape" || key === "0") resetZoom(axis);
  else if (key === "Home" || key === "End") moveCursor(xs.at(key === "Home" ? 0 : -1) ?? null);
  else if (key === "+" || key === "=") zoom(axis, (low + middle) / 2, (high + middle) / 2);
  else if (key === "-") moveWithinRuns(2 * low - middle, 2 * high - middle);
  else if (way && shiftKey) {
    const quarter = (high - low) / 4;
    const shift = way * (axis === "step" ? Math.ceil(quarter) : quarter);
    moveWithinRuns(low + shift, high + shift);
  } else if (way) {
    const stride = Math.ceil(xs.length / 100);
    const next = nearest(xs, middle) + (cursor === null ? 0 : way * stride);
    moveCursor(xs[Math.min(Math.max(next, 0), xs.length - 1)] ?? null);
  } else return false;
  return true;
}
