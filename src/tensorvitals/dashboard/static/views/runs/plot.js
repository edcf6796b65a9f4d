// The ranked metric against one setting. Each run is a dot that opens it.

import { choice } from "../../controls.js";
import { drawing } from "../../curve/drawing.js";
import { yScale } from "../../curve/scales.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { asNumber, compare, differingKeys, settingOf } from "./settings.js";
import { linkTo } from "./table.js";

/** @typedef {import("./types.js").Run} Run */

const LEAST_RUNS = 3;
const [X_TICKS, Y_TICKS] = [8, 5];
// The ratios of the largest value to the least from which an axis is logarithmic.
const [LOG_X, LOG_Y] = [20, 100];
const MOST_SETTINGS_SHOWN = 4;

export function sweepPlot() {
  const against = choice("against", "runs.against");
  const [heading, note] = [h("h2"), h("span", { class: "faint push" })];
  const area = h("div", { class: "curve-area", role: "group" });
  const element = h(
    "section",
    { class: "card sweep", hidden: true },
    h("div", { class: "toolbar" }, heading, against.element, note),
    h("div", { class: "curve-plot" }, area),
  );
  return {
    element,
    /** @param {Run[]} found @param {import("./types.js").Ranking | null} ranking */
    draw(found, ranking) {
      const scored = found.filter((run) => ranking?.standings.has(run.name));
      const keys = differingKeys(scored);
      element.hidden = !keys.length || scored.length < LEAST_RUNS;
      if (element.hidden || !ranking) return;
      const key = against.sync(keys, likeliestKey(scored, keys));
      const points = scored.flatMap((run) => {
        const [standing, x] = [ranking.standings.get(run.name), settingOf(run, key)];
        return standing && x !== undefined ? [{ ...standing, run, x }] : [];
      });
      const across = settingAxis(points.map(({ x }) => x));
      const finite = points.map(({ value }) => value).filter(Number.isFinite);
      const isLog = spans(finite, LOG_Y);
      const up = yScale(finite, isLog, Y_TICKS);
      const shownKeys = [...new Set([key, ...keys])].slice(0, MOST_SETTINGS_SHOWN);
      const worst = ranking.sign > 0 ? 0 : 1;
      const dots = points.map((point) => {
        const { run, x, value, place, last } = point;
        const left = across.fraction(across.place(x));
        const bottom = place ? up.fraction(value) : worst;
        const lines = [
          run.name,
          `${ranking.metric} ${format.number(value)}`,
          place && endsNonFinite(point) && `ends in ${format.number(last[0])}`,
          isUnfinished(point) && `${run.state} at step ${format.count(run.last_step)}`,
          ...shownKeys.map((one) => `${one}=${format.setting(settingOf(run, one))}`),
        ].filter(Boolean);
        const kinds = [
          place === 1 && "best",
          endsNonFinite(point) && "nan",
          isUnfinished(point) && "unfinished",
        ];
        const attributes = {
          class: ["point", ...kinds, left > 0.5 && "left"].filter(Boolean).join(" "),
          href: linkTo(run.name),
          style: `left:${100 * left}%;bottom:${100 * bottom}%`,
          "aria-label": lines.join(", "),
          tabindex: -1, // the table has the same links
        };
        return h("a", attributes, h("span", {}, lines.join("\n")));
      });
      const title = `${ranking.by} ${ranking.metric}`;
      const absent = found.length - points.length;
      const notes = [
        across.isLog && `${key} on a log scale`,
        isLog && `${ranking.metric} on a log scale`,
        points.some(endsNonFinite) && "orange: ends in NaN or Inf",
        points.some(isUnfinished) && "hollow: not finished",
        absent > 0 && `not shown: ${format.counted(absent, "run")} without a value`,
      ];
      fill(heading, title);
      fill(note, notes.filter(Boolean).join(" · "));
      area.ariaLabel = `${title} against ${key}`;
      area.style.left = `${Math.max(4, ...up.ticks.map(({ text }) => text.length)) + 2}ch`;
      fill(area, h("div", { class: "curve-picture" }, drawing([], across, up)), dots);
    },
  };
}

/** @param {import("./types.js").Standing} standing */
function endsNonFinite({ last }) {
  return !Number.isFinite(Number(last[0]));
}

/** Its value may be poor only because it trained less. @param {{run: Run}} point */
function isUnfinished({ run }) {
  return run.state !== "finished" && !run.imported_from;
}

/** A seed, or a text that no two runs share such as a path, says little. @param {Run[]} runs @param {string[]} keys */
function likeliestKey(runs, keys) {
  return keys.find((key) => {
    const values = runs.map((run) => settingOf(run, key));
    const isShared = new Set(values.map(format.setting)).size < values.length;
    return !/seed/i.test(key) && (isShared || values.map(asNumber).every(Number.isFinite));
  });
}

/** Return a scale, and the `place` on it of a setting's value. @param {unknown[]} values */
function settingAxis(values) {
  const numbers = values.map(asNumber);
  const isLog = spans(numbers, LOG_X);
  // With a zero, as for weight decay, a log scale has no place and a linear one no room.
  const isCrowded = !isLog && spans(numbers.filter(Boolean), LOG_X);
  const texts = [...new Set(values.toSorted(compare).map(format.setting))];
  if (numbers.every(Number.isFinite) && !isCrowded) {
    const scale = yScale(numbers, isLog, X_TICKS);
    const own = texts.map((text) => ({ value: Number(text), text: format.number(text) }));
    const places = own.map(({ value }) => scale.fraction(value));
    const haveRoom = places.every((one, at) => !at || one - places[at - 1] > 0.6 / X_TICKS);
    return { ...scale, ticks: haveRoom ? own : scale.ticks, place: asNumber, isLog };
  }
  const stride = Math.ceil(texts.length / X_TICKS);
  const letters = Math.floor((110 * stride) / texts.length);
  return {
    fraction: (/** @type {number} */ index) => (index + 0.5) / texts.length,
    ticks: texts
      .map((text, value) => ({
        value,
        text: text.length > letters ? `…${text.slice(1 - letters)}` : text,
      }))
      .filter(({ value }) => value % stride === 0),
    place: (/** @type {unknown} */ value) => texts.indexOf(format.setting(value)),
    isLog: false,
  };
}

/** Whether all are positive, and the largest is `ratio` times the least. @param {number[]} values @param {number} ratio */
function spans(values, ratio) {
  const least = Math.min(...values);
  return least > 0 && Math.max(...values) >= ratio * least;
}
