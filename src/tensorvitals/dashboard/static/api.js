// Fetches from the server or, in the HTML report, from the responses embedded in the file.

import { clickEnded } from "./click.js";
import { merged } from "./state.js";

/** @typedef {import("./state.js").Values} Values */

export const isOffline = typeof ANSWERS !== "undefined";

/** Thrown by a view that has nothing to show. It is not an error: it says how to get data. */
export class Empty extends Error {}

const token = new URLSearchParams(location.search).get("token");

/** A relative URL, for a link or an image. @param {string} route @param {Values} [asked] */
export function url(route, asked = {}) {
  return `api/${route}?${merged({ ...asked, token })}`;
}

/**
 * NaN and the infinities come as strings, which `Number` reads.
 * @template T
 * @param {string} route
 * @param {Values} [asked]
 * @returns {Promise<T>}
 */
export async function ask(route, asked = {}) {
  if (isOffline) return /** @type {T} */ (storedAnswer(route, merged(asked)));
  const response = await fetch(url(route, asked)).catch(() => {
    throw new Error("The server does not answer. Is `tensorvitals ui` still running?");
  });
  const isJson = response.ok || response.headers.get("content-type")?.includes("json");
  const answer = isJson ? await response.json() : { error: await response.text() };
  await clickEnded();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** Return an `ask` for one route that caches its response until `stamp` changes. @param {string} route */
export function asker(route) {
  /** @type {{key: string, answer: unknown} | undefined} */
  let last;
  /** @template T @param {Values} asked @param {string} stamp */
  return async (asked, stamp) => {
    const key = JSON.stringify([asked, stamp]);
    if (last?.key !== key) last = { key, answer: await ask(route, asked) };
    return /** @type {T} */ (last.answer);
  };
}

/**
 * A stored answer serves every request that agrees with it on the parameters that it names, so a
 * zoom gets the whole range. The answer that names the most parameters wins.
 * @param {string} route
 * @param {URLSearchParams} asked
 */
function storedAnswer(route, asked) {
  const [best] = (ANSWERS ?? [])
    .filter((one) => one.route === route)
    .filter((one) => Object.entries(one.asked).every(([key, value]) => asked.get(key) === value))
    .sort((a, b) => Object.keys(b.asked).length - Object.keys(a.asked).length);
  if (!best) throw new Empty("This file does not hold that. `tensorvitals ui` shows it all.");
  if (best.error) throw new Error(best.error);
  return structuredClone(best.answer);
}
