// A click is lost if its element is replaced between the press and the release. A live run is
// redrawn after each response, so responses wait for the release.

const CLICKABLE = "a, button, summary, label, [role=option], [data-key]";

let released = Promise.resolve();
let release = () => {};

/** Resolve once no link or button is held down. */
export function clickEnded() {
  return released;
}

/** @param {PointerEvent} event */
function onPress({ button, target }) {
  release();
  if (button !== 0 || !(target instanceof Element) || !target.closest(CLICKABLE)) return;
  // A slider updates while it is dragged, and an open dropdown sends no `pointerup`.
  if (target.matches("input[type=range], select")) return;
  released = new Promise((resolve) => {
    // The `click` event follows `pointerup` in the same task.
    release = () => setTimeout(resolve);
  });
}

addEventListener("pointerdown", onPress, { capture: true });
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => release(), { capture: true });
}
addEventListener("blur", () => release());
