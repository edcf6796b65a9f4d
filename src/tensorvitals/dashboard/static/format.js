// Numbers and names as people read them.

/** @typedef {number | string} Float NaN and the infinities come from the server as strings. */

const MOST_DIGITS = 9; // tell any two float32 values apart
const [SHORT_NAME, LONG_STRETCH] = [16, 5]; // in letters
// A number stays whole, and with the word before it: "lr_1e-4" is one word.
const WORD_END = /(?<=\/)|(?<=[_ ,-])(?![-.]?\d)/;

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

/** The ends of a range, with more digits if they need them to differ. @param {number} low @param {number} high @param {number} digits */
export function ends(low, high, digits) {
  const needed = Math.ceil(Math.log10(Math.max(-low, high) / (high - low))) + 1;
  const shown = Number.isFinite(needed) ? Math.min(Math.max(needed, digits), MOST_DIGITS) : digits;
  return [number(low, shown), number(high, shown)];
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
 * Drop the long stretches of words that all the names share, so that what tells them apart is seen.
 * @param {string[]} names
 */
export function distinctParts(names) {
  if (names.length < 2 || names.every((name) => name.length <= SHORT_NAME)) return names;
  const words = names.map((name) => name.split(WORD_END));
  const long = sharedStretches(words).filter(({ text }) => text.length >= LONG_STRETCH);
  // A name with no word of its own keeps its end.
  const dropped = long.reduce((sum, { text }) => sum + text.length, 0);
  if (names.some((name) => name.length === dropped)) long.pop();
  return words.map((own, index) => {
    for (const { starts, size } of long.toReversed()) own.splice(starts[index], size, "…");
    return own.join("").replace(/[_ ,-]…/g, "…");
  });
}

/** Return the stretches of words that every name has, in the same order. @param {string[][]} words */
function sharedStretches(words) {
  /** @type {{starts: number[], size: number, text: string}[]} */
  const stretches = [];
  let ends = words.map(() => 0);
  for (const [place, word] of words[0].entries()) {
    const starts = words.map((own, index) => (index ? own.indexOf(word, ends[index]) : place));
    if (starts.includes(-1)) continue;
    const open = starts.every((at, index) => at === ends[index]) && stretches.at(-1);
    if (open) Object.assign(open, { size: open.size + 1, text: open.text + word });
    else stretches.push({ starts, size: 1, text: word });
    ends = starts.map((at) => at + 1);
  }
  return stretches;
}

/** A config value. @param {unknown} value */
export function setting(value) {
  if (value === undefined) return "–";
  return typeof value === "string" ? value : JSON.stringify(value);
}
