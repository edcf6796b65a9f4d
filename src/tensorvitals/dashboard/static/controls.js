// Inputs that each stand for one key of the state. Make one once, and `sync` it on every update.

import { fill, h } from "./dom.js";
import { count } from "./format.js";
import * as state from "./state.js";

const TYPING_PAUSE_MS = 150;

/** @param {string} label @param {string} key @param {state.Values} [alsoSet] */
export function choice(label, key, alsoSet = {}) {
  /** @type {HTMLSelectElement} */
  const select = h("select", {
    "aria-label": label,
    onchange: () => state.set({ [key]: select.value, ...alsoSet }),
  });
  return {
    element: h("label", { class: "control" }, label, select),
    /**
     * Return the state's value if it is an option, or else `fallback`, or else the first.
     * @param {(string | [value: string, text: string])[]} options
     * @param {string} [fallback]
     */
    sync(options, fallback) {
      const pairs = options.map((one) => (typeof one === "string" ? [one, one] : one));
      const values = pairs.map(([value]) => value);
      const named = [state.get(key), fallback].find((one) => one != null && values.includes(one));
      const value = named ?? values[0] ?? "";
      setOptions(select, pairs, value);
      return value;
    },
  };
}

/**
 * Show these options and this value, unless the user is choosing: that would close the dropdown.
 * @param {HTMLSelectElement} select @param {string[][]} pairs Values and texts. @param {string} value
 */
export function setOptions(select, pairs, value) {
  if (CSS.supports("selector(:open)") && select.matches(":open")) return;
  const shown = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(shown) !== JSON.stringify(pairs)) {
    fill(
      select,
      pairs.map(([value, text]) => h("option", { value }, text)),
    );
  }
  select.value = value;
}

/** @param {string} label @param {string} key @param {state.Values} [alsoSet] */
export function toggle(label, key, alsoSet = {}) {
  /** @returns {void} */
  const onchange = () => state.set({ [key]: +box.checked, ...alsoSet });
  const box = h("input", { type: "checkbox", onchange });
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

/** The sign that a view has stopped following a live run, with the way back. */
export function paused() {
  const everything = { from: null, to: null, since: null, until: null, step: null };
  const onclick = () => state.set(everything, { push: true });
  const text = h("span");
  const button = h(
    "button",
    { type: "button", class: "button primary", onclick },
    "Follow the run",
  );
  const element = h("div", { class: "paused", role: "status", hidden: true }, text, button);
  return {
    element,
    /** @param {string[]} keys Those that hold the view still. None if no run is live. */
    sync(keys) {
      const key = keys.find((one) => state.number(one) !== null);
      element.hidden = !key;
      if (!key) return;
      const step = count(state.number(key));
      const shown = { step: `step ${step}`, to: `nothing after step ${step}` }[key];
      const said = `The run goes on, but this view shows ${shown ?? "a fixed span of time"}.`;
      if (text.textContent !== said) fill(text, said);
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
      timer = setTimeout(() => {
        timer = 0;
        state.set({ [key]: input.value || null });
      }, TYPING_PAUSE_MS);
    },
  });
  return {
    element: input,
    /** @returns {(text: string) => boolean} */
    sync() {
      const query = state.get(key) ?? "";
      if (document.activeElement !== input && !timer) input.value = query;
      return matcher(query);
    },
  };
}

/** @param {string} query @returns {(text: string) => boolean} */
export function matcher(query) {
  try {
    const pattern = new RegExp(query, "i");
    return (text) => pattern.test(text);
  } catch {
    // Not a valid expression: it is half typed, or meant literally.
    return (text) => text.toLowerCase().includes(query.toLowerCase());
  }
}
