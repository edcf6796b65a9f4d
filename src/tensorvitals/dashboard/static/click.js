// A click is lost if its element is replaced or moved between the press and the release, so every
// redraw and every response waits for the release.

/** @type {Promise<void> | null} */
let held = null;
let finish = () => {};
let timer = 0;

/** Resolve once no mouse button, finger or space bar is held down. */
export async function clickEnded() {
  while (held) await held;
}

function press() {
  clearTimeout(timer);
  held ??= new Promise((resolve) => {
    finish = resolve;
  });
}

function release() {
  if (!held) return;
  clearTimeout(timer);
  // The `click` event follows in the same task.
  timer = setTimeout(() => {
    held = null;
    finish();
  });
}

/** @param {PointerEvent} event */
function onPointerDown({ button, target, offsetX, offsetY }) {
  if (button !== 0 || !(target instanceof Element)) return;
  const { clientWidth, clientHeight } = target;
  const isOnScrollbar = clientWidth > 0 && (offsetX > clientWidth || offsetY > clientHeight);
  // A slider or a scrolled list updates while it is dragged, and a dropdown sends no `pointerup`.
  if (!isOnScrollbar && !target.closest("input[type=range], select")) press();
}

/** @param {KeyboardEvent} event */
function onKeyDown({ key, target }) {
  const clicked = "button, summary, input[type=checkbox]";
  if (key === " " && target instanceof Element && target.matches(clicked)) press();
}

const early = { capture: true };
addEventListener("pointerdown", onPointerDown, early);
addEventListener("keydown", onKeyDown, early);
addEventListener("keyup", ({ key }) => key === " " && release(), early);
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, release, early);
}
addEventListener("blur", release);
