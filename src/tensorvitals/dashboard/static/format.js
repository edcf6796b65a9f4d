// Numbers and names as people read them.

/** @typedef {number | string} Float NaN and the infinities come from the server as strings. */

/** @param {Float | null | undefined} given */
export function number(given, digits = 4) {
  if (given === null || given === undefined) return "–";
  const value = Number(given);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return size >= 10 ** digits ? count(Math.round(value)) : String(+value.toPrecision(digits));
}

/** @param {number | null | undefined} value */
export function count(value) {
  return value === null || value === undefined ? "–" : value.toLocaleString("en-US");
}

/** @param {number} value @param {string} noun */
export function counted(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return `${number(size / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** In local time. @param {number | null} seconds */
export function date(seconds) {
  if (!seconds) return "–";
  // The Swedish locale formats dates as ISO 8601.
  return new Date(seconds * 1000).toLocaleString("sv-SE").slice(0, 16);
}

/** @param {number} first @param {number} last */
export function steps(first, last) {
  return first === last ? `step ${count(first)}` : `steps ${count(first)}–${count(last)}`;
}

/** @param {string} name */
export function layer(name) {
  return name || "(model)";
}

/**
 * Drops words from the start of a dotted name until it fits, but not its numbers or its last word.
 * @param {string} name @param {number} width
 */
export function shortName(name, width) {
  const parts = name.split(".");
  let text = name;
  for (let at = 0; at < parts.length - 1 && text.length > width; at++) {
    if (!/\d/.test(parts[at])) parts[at] = "…";
    text = parts.join(".").replace(/\.?…[.…]*/g, "…");
  }
  return text;
}

/**
 * Shorten names by the words that they all begin with, so that what tells them apart is seen.
 * @param {string[]} names
 */
export function distinctParts(names) {
  const words = names.map((name) => name.split(/(?<=[/_ ,-])/));
  const first = words[0]?.findIndex((word, at) =>
    words.some((own) => own[at] !== word || at === own.length - 1),
  );
  const isShort = names.length < 2 || names.every((name) => name.length <= 16);
  return isShort || !first ? names : words.map((own) => `…${own.slice(first).join("")}`);
}

/** A config value. @param {unknown} value */
export function setting(value) {
  if (value === undefined) return "–";
  return typeof value === "string" ? value : JSON.stringify(value);
}
