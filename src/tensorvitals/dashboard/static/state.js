// All that decides what is on screen lives in the URL's fragment, so a link restores it.
//
// Views share these keys: `view`; `run`, repeated, the first being the one in focus; `from` and
// `to`, the steps zoomed in on; `step`; `layer`; `signal`; `rank`.

/** @typedef {string | number | boolean | null | undefined} Value */
/** @typedef {Record<string, Value | Value[]>} Values Null and false leave a key out. */

/** @type {(() => void)[]} */
const listeners = [];
let current = read();

function read() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {string} key */
export function get(key) {
  return current.get(key);
}

/** @param {string} key */
export function all(key) {
  return current.getAll(key);
}

/** @param {string} key @returns {number | null} */
export function number(key) {
  const value = Number.parseFloat(get(key) ?? "");
  return Number.isFinite(value) ? value : null;
}

/** The run in focus. */
export function run() {
  return get("run") ?? "";
}

/** @param {Values} values @param {URLSearchParams} [base] */
export function merged(values, base) {
  const result = new URLSearchParams(base);
  for (const [key, value] of Object.entries(values)) {
    result.delete(key);
    for (const one of [value].flat()) {
      if (one !== null && one !== undefined && one !== false) result.append(key, String(one));
    }
  }
  return result;
}

/** The href of this page with some changes. @param {Values} changes */
export function link(changes) {
  return `#${merged(changes, current)}`;
}

/** @param {Values} changes @param {{push?: boolean}} [options] With `push`, Back undoes it. */
export function set(changes, { push = false } = {}) {
  // A link may have been followed whose `hashchange` event is still to come.
  current = read();
  const next = merged(changes, current);
  if (sorted(next) === sorted(current)) return;
  current = next;
  history[push ? "pushState" : "replaceState"](null, "", `#${next}`);
  for (const listener of listeners) listener();
}

/** @param {() => void} listener */
export function onChange(listener) {
  listeners.push(listener);
}

/** @param {URLSearchParams} parameters */
function sorted(parameters) {
  const copy = new URLSearchParams(parameters);
  copy.sort();
  return String(copy);
}

addEventListener("hashchange", () => {
  current = read();
  for (const listener of listeners) listener();
});
