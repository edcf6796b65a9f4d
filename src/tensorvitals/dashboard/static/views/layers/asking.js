import { ask } from "../../api.js";

/** Return an `ask` for one route that repeats no question until `stamp` changes. @param {string} route */
export function asker(route) {
  /** @type {{key: string, answer: unknown} | undefined} */
  let last;
  /** @template T @param {import("../../state.js").Values} asked @param {string} stamp */
  return async (asked, stamp) => {
    const key = JSON.stringify([asked, stamp]);
    if (last?.key !== key) last = { key, answer: await ask(route, asked) };
    return /** @type {T} */ (last.answer);
  };
}
