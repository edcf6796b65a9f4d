// Where time and memory go: the advice, the step's parts on each rank, and the deep profile.

import { asker, Empty } from "../api.js";
import { choice, search, unzoom } from "../controls.js";
import { zoomOf } from "../curve/cursor.js";
import { curveChart } from "../curve.js";
import { fill, h, notice, withCode } from "../dom.js";
import * as state from "../state.js";
import { palette } from "../theme.js";
import { bucketsCard, caption, fusionCard, layersCard, opsCard } from "./profile/deep.js";
import { bar, card, duration, keyed, partColor, percent, table } from "./profile/parts.js";

/** @typedef {import("./profile/types.js").Performance} Performance */

const CHART = { height: 160, legend: true };
const PX_TO_BUCKET = 2; // each bucket keeps the extremes of every part
const NO_DEEP_PROFILE =
  "For time by layer and op, call `run.profile()`, or ask a running job with " +
  "`tensorvitals profile --request 3`.";

/** @type {import("../views.js").Open} */
export function open(root) {
  const [rank, filter] = [choice("Rank", "rank"), search("Filter layers", "profile.filter")];
  const [times, memory] = [curveChart(), curveChart()];
  const [top, facts, deepCards] = ["stack", "toolbar facts", "stack"].map((name) =>
    h("div", { class: name }),
  );
  const memoryCard = card("Memory, MiB", memory.element);
  const deepTop = h(
    "div",
    { class: "toolbar" },
    h("h2", {}, "Deep profile"),
    filter.element,
    facts,
  );
  const charts = h(
    "div",
    { class: "pair" },
    card("Parts of a step, ms", times.element),
    memoryCard,
  );
  const zoom = unzoom();
  const hint = h(
    "span",
    { class: "faint" },
    "Times leave out pauses such as validation, and the first of several steps. Drag across a chart to zoom.",
  );
  const tools = h(
    "div",
    { class: "toolbar over-steps" },
    h("h2", {}, "Step by step"),
    rank.element,
    hint,
    zoom.element,
  );
  root.append(top, tools, charts, h("div", { class: "stack" }, deepTop, deepCards));
  const [askSummary, askHistory] = ["profile/summary", "profile/history"].map(asker);

  return async (stamp) => {
    const run = state.run();
    /** @type {Performance} */
    const found = await askSummary({ run }, stamp);
    const { steps, profile, problems } = found;
    if (!steps && !profile) {
      if (problems.length) throw new Error(problems.join(" "));
      throw new Empty("No step has been timed. `vitals.watch(model, optimizer)` times them all.");
    }
    const numbers = (steps ?? profile)?.ranks.map((one) => String(one.rank)) ?? [];
    const chosen = Number(rank.sync(numbers, String(steps?.slow_rank?.rank)));
    rank.element.hidden = numbers.length < 2;
    zoom.sync();
    const [from, to] = zoomOf("step");
    const width = Math.ceil(root.clientWidth / PX_TO_BUCKET);
    // The summary has already said why timings cannot be read.
    /** @type {import("./profile/types.js").History} */
    const history = steps
      ? await askHistory({ run, rank: chosen, from, to, width }, stamp)
      : { parts: [], memory: [] };
    const failures = problems.map((problem) => notice(new Error(problem)));
    fill(top, failures, adviceCard(found.advice), steps && splitCard(steps));

    memoryCard.hidden = !history.memory.length;
    const parts = history.parts.map((line) => scaled(line, 1e3, partColor(line.name)));
    const usage = history.memory.map((line, at) => scaled(line, 2 ** -20, palette()[at]));
    await times.draw(parts, { ...CHART, unit: "ms" });
    await memory.draw(usage, { ...CHART, unit: "MiB" });

    const deep = profile?.ranks.find((one) => one.rank === chosen);
    deepTop.hidden = !deep;
    if (!profile || !deep) {
      const reason = profile
        ? "This rank took no part in the latest deep profile."
        : NO_DEEP_PROFILE;
      return fill(deepCards, h("div", { class: "card" }, notice(reason)));
    }
    fill(facts, caption(deep, profile));
    const others = [opsCard(deep), fusionCard(found.fusion), bucketsCard(found.buckets)];
    fill(
      deepCards,
      layersCard(deep, found.costs, filter.sync()),
      h("div", { class: "pair" }, others),
    );
  };
}

/** @param {Performance["advice"]} advice */
function adviceCard(advice) {
  const items = advice.map(({ message, action, gain, basis, is_urgent }) =>
    h(
      "li",
      {},
      h("b", {}, message),
      is_urgent && h("span", { class: "badge error" }, "urgent"),
      gain !== null && h("span", { class: "badge running" }, `saves ${percent(gain)}, ${basis}`),
      h("div", {}, withCode(action)),
    ),
  );
  return card("Advice", items.length ? h("ol", {}, items) : h("p", {}, "Nothing stands out."));
}

/** @param {import("./profile/types.js").Steps} steps */
function splitCard({ parts, ranks, slow_rank }) {
  const longest = Math.max(...ranks.map((one) => one.mean));
  const rows = ranks.map((one) => [
    `rank ${one.rank}`,
    bar(one.parts, longest),
    ...parts.map((part) => {
      const isToBlame = slow_rank?.rank === one.rank && slow_rank.part === part;
      return h("span", { class: isToBlame && "badge warning" }, duration(one.parts[part]));
    }),
    duration(one.mean),
    duration(one.p95),
  ]);
  const split = table(["", "", ...parts.map(keyed), "mean", "p95"], rows);
  return card("A step, on average", h("div", { class: "scrolls split" }, split));
}

/** @param {{name: string, x: number[], y: number[]}} line @param {number} factor @param {string} color */
function scaled(line, factor, color) {
  return { ...line, color, y: line.y.map((value) => value * factor) };
}
