// Where time and memory go: the advice, the step's parts on each rank, and the deep profile.

import { ask, Empty } from "../api.js";
import { choice, search } from "../controls.js";
import { curveChart } from "../curve.js";
import { fill, h, notice, withCode } from "../dom.js";
import * as state from "../state.js";
import { palette } from "../theme.js";
import { bucketsCard, caption, fusionCard, layersCard, opsCard } from "./profile/deep.js";
import { bar, card, duration, keyed, partColor, percent, table } from "./profile/parts.js";

/** @typedef {import("./profile/types.js").Performance} Performance */

const CHART = { height: 130, legend: false };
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
  const ranks = h("div", { class: "toolbar" }, rank.element);
  root.append(top, ranks, charts, h("div", { class: "stack" }, deepTop, deepCards));
  /** @type {{stamp: string, found: Performance} | undefined} */
  let known;

  return async (stamp) => {
    if (known?.stamp !== stamp) {
      known = { stamp, found: await ask("profile/summary", { run: state.run() }) };
    }
    const { found } = known;
    const { steps, profile, problems } = found;
    if (!steps && !profile) {
      if (problems.length) throw new Error(problems.join(" "));
      throw new Empty("No step has been timed. `vitals.watch(model, optimizer)` times them all.");
    }
    const numbers = (steps ?? profile)?.ranks.map((one) => String(one.rank)) ?? [];
    const chosen = Number(rank.sync(numbers, String(steps?.slow_rank?.rank)));
    ranks.hidden = numbers.length < 2;
    const failures = problems.map((problem) => notice(new Error(problem)));
    fill(top, failures, adviceCard(found.advice), steps && splitCard(steps));

    const usage = memoryLines(found, chosen);
    memoryCard.hidden = !usage.length;
    await times.draw(timeLines(found, chosen), CHART);
    await memory.draw(usage, { ...CHART, legend: usage.length > 1 });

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
  return card("A step", h("div", { class: "scrolls split" }, split));
}

/** @param {Performance} found @param {number} rank */
function timeLines({ steps }, rank) {
  const history = steps?.history.find((one) => one.rank === rank);
  return Object.entries(history?.parts ?? {}).map(([name, seconds]) => {
    return {
      name,
      color: partColor(name),
      x: history?.steps ?? [],
      y: seconds.map((one) => one * 1e3),
    };
  });
}

/** @param {Performance} found @param {number} rank */
function memoryLines({ memory }, rank) {
  const own = memory?.ranks.find((one) => one.rank === rank);
  return Object.entries({ resident: own?.host, device: own?.device }).flatMap(
    ([name, usage], at) =>
      usage
        ? [
            {
              name,
              color: palette()[at],
              x: usage.steps,
              y: usage.history.map((one) => one / 2 ** 20),
            },
          ]
        : [],
  );
}
