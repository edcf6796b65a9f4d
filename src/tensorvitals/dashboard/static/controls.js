// Inputs that each stand for one key of the state. Make one once, and `sync` it on every update.

import { fill, h } from "./dom.js";
import * as state from "./state.js";

const TYPING_PAUSE_MS = 150;

/** @param {string} label @param {string} key @param {state.Values} [alsoSet] */
export function choice(label, key, alsoSet = {}) {
  /** @type {HTMLSelectElement} */
  const select = h("select", {
    "aria-label": label,
    onchange: () => state.set({ [key]: select.value, ...alsoSet }),
  });
  let shown = "";
  return {
    element: h("label", { class: "control" }, label, select),
    /**
     * Return the state's value if it is an option, or else `fallback`, or else the first.
     * @param {(string | [value: string, text: string])[]} options
     * @param {string} [fallback]
     */
    sync(options, fallback) {
      const pairs = options.map((one) => (typeof one === "string" ? [one, one] : one));
      // Replacing the options would close an open dropdown.
      if (shown !== JSON.stringify(pairs)) {
        shown = JSON.stringify(pairs);
        fill(
          select,
          pairs.map(([value, text]) => h("option", { value }, text)),
        );
      }
      const values = pairs.map(([value]) => value);
      const value = [state.get(key), fallback].find((one) => one != null && values.includes(one));
      select.value = value ?? values[0] ?? "";
      return select.value;
    },
  };
}

/** @param {string} label @param {string} key */
export function toggle(label, key) {
  /** @type {HTMLInputElement} */
  const box = h("input", { type: "checkbox", onchange: () => state.set({ [key]: +box.checked }) });
  return {
    element: h("label", { class: "control" }, box, label),
    sync(fallback = false) {
      box.checked = Boolean(state.number(key) ?? fallback);
      return box.checked;
    },
  };
}

/** Every view shares the zoom, so each shows that there is one, and has a way out of it. */
export function unzoom() {
  const onclick = () => state.set({ from: null, to: null }, { push: true });
  const element = h("button", { type: "button", hidden: true, onclick }, "All steps");
  return {
    element,
    sync() {
      element.hidden = state.number("from") === null && state.number("to") === null;
    },
  };
}

/** A filter by regular expression, which the "/" key focuses. @param {string} label @param {string} key */
export function search(label, key) {
  let timer = 0;
  const input = h("input", {
    type: "search",
    placeholder: `${label} (regex)`,
    "aria-label": label,
    spellcheck: "false",
    oninput: () => {
      clearTimeout(timer);
      timer = setTimeout(() => state.set({ [key]: input.value || null }), TYPING_PAUSE_MS);
    },
  });
  return {
    element: input,
    /** @returns {(text: string) => boolean} */
    sync() {
      const query = state.get(key) ?? "";
      if (document.activeElement !== input) input.value = query;
      try {
        const pattern = new RegExp(query, "i");
        return (text) => pattern.test(text);
      } catch {
        // Not a valid expression: it is half typed, or meant literally.
        return (text) => text.toLowerCase().includes(query.toLowerCase());
      }
    },
  };
}
