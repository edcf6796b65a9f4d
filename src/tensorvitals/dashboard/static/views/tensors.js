// The tensors that a dump saved: a step's list, and one of them as a picture and as numbers.

import { ask, Empty } from "../api.js";
import { choice, search } from "../controls.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import * as state from "../state.js";
import { inspector } from "./tensors/inspector.js";
import { chosenAmong, tensorList } from "./tensors/list.js";

/**
 * @typedef {object} Listing
 * @property {number[]} steps
 * @property {number} step
 * @property {number[]} ranks
 * @property {number} rank
 * @property {{where: string, step: number} | null} alarm
 * @property {boolean} [imported]
 * @property {import("./tensors/list.js").Tensor[]} tensors
 */

const NO_DUMP =
  'This run saved no tensors. Ask for some with `vitals.watch(model, optimizer, dump="0,5-8")`, or, while it runs, with `tensorvitals dump`.';
const NO_ARRAYS = "This log holds no tensors. Of other tools' files, only a MindSpore dump does.";

/** @type {import("../views.js").Open} */
export function open(root) {
  const filter = search("Filter tensors", "tensors.filter");
  const signal = choice("Signal", "tensors.only", { "tensors.window": null });
  const [step, rank] = [choice("Step", "step"), choice("Rank", "rank")];
  /** @type {{stamp: string, asked: string, listing: Listing} | undefined} */
  let loaded;
  /** @param {number} by */
  const stepBy = (by) =>
    loaded?.listing.steps[loaded.listing.steps.indexOf(loaded.listing.step) + by];
  const [back, on] = [-1, 1].map((by) => {
    const named = { "aria-label": by < 0 ? "Previous step" : "Next step" };
    const onclick = () => state.set({ step: stepBy(by) ?? loaded?.listing.step });
    return h("button", { ...named, onclick }, by < 0 ? "‹" : "›");
  });
  const remark = h("span", { class: "faint" });
  const stepper = h("span", { class: "control" }, step.element, back, on);
  const [list, detail] = [tensorList(), inspector()];
  root.append(
    h("div", { class: "bar" }, filter.element, signal.element, stepper, rank.element, remark),
    h("div", { class: "panes" }, list.element, detail.element),
  );

  return async (stamp) => {
    const run = state.run();
    const [atStep, atRank] = [whole("step"), whole("rank")];
    const asked = JSON.stringify([run, atStep, atRank]);
    if (loaded?.asked !== asked || loaded.stamp !== stamp) {
      // The alarm decides what the user has not chosen, but a new one must not move what is shown.
      const held = loaded?.asked === asked && loaded.listing.steps.length ? loaded.listing : null;
      const place = { run, step: atStep ?? held?.step, rank: atRank ?? held?.rank };
      /** @type {Listing} */
      const listing = await ask("tensors/list", place);
      loaded = { stamp, asked, listing: { ...listing, alarm: (held ?? listing).alarm } };
    }
    const { listing } = loaded;
    if (!listing.steps.length) throw new Empty(listing.imported ? NO_ARRAYS : NO_DUMP);
    step.sync(listing.steps.map(String), String(listing.step));
    rank.sync(listing.ranks.map(String), String(listing.rank));
    rank.element.hidden = listing.ranks.length < 2;
    [back.disabled, on.disabled] = [stepBy(-1) === undefined, stepBy(1) === undefined];
    const wanted = atStep ?? listing.alarm?.step ?? listing.step;
    const missed = `Step ${format.count(wanted)}${atStep === null ? ", of the alarm," : ""}`;
    remark.textContent = listing.steps.includes(wanted)
      ? ""
      : `${missed} was not dumped. This is the nearest that was.`;

    const signals = new Set(listing.tensors.map((one) => one.signal));
    const [only, passes] = [signal.sync([["", "all"], ...signals]), filter.sync()];
    const passing = listing.tensors.filter(
      (one) => (!only || one.signal === only) && passes(format.layer(one.name)),
    );
    const chosen = chosenAmong(listing.tensors, passing, listing.alarm?.where ?? null, only);
    list.draw(passing, listing.tensors.length, chosen);
    await detail.draw(stamp, chosen, { run, step: listing.step, rank: listing.rank });
  };
}

/** @param {string} key */
function whole(key) {
  const value = state.number(key);
  return value === null ? null : Math.round(value);
}
