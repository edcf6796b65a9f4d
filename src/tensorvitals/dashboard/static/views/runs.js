// Every run in the folder, ranked by a metric, and the settings in which they differ.

import { ask, Empty } from "../api.js";
import { clickEnded } from "../click.js";
import { search } from "../controls.js";
import { fill, h, notice } from "../dom.js";
import * as format from "../format.js";
import * as state from "../state.js";
import { isDark } from "../theme.js";
import { sweepPlot } from "./runs/plot.js";
import { ranker } from "./runs/ranking.js";
import { differingKeys, filtered } from "./runs/settings.js";
import { setTicked, table, ticked } from "./runs/table.js";

const PATIENCE_MS = 1000;

/** @param {HTMLElement} root */
export function open(root) {
  const filter = search("Name, state or key=value", "runs");
  const [rank, plot] = [ranker(), sweepPlot()];
  const actions = h("span", { class: "toolbar push" });
  const tally = h("span", { class: "faint" });
  const card = h("div", { class: "card scrolls" });
  const remark = h("p", { class: "faint" });
  root.append(
    h("div", { class: "toolbar" }, filter.element, rank.element, tally),
    plot.element,
    h("div", { class: "toolbar actions" }, remark, actions),
    card,
  );
  /** @type {import("./runs/types.js").Run[]} */
  let all = [];
  /** @type {import("./runs/types.js").Scores | undefined} */
  let scores;
  /** @type {Promise<void> | null} */
  let scoring = null;
  /** @type {string | undefined} */
  let shownState;
  let [scored, drawn, problem] = ["", "", ""];

  /** Read the metrics again if a run has changed, or another metric is wanted. */
  async function score() {
    const metric = state.get("runs.metric");
    const wanted = JSON.stringify([all, metric]);
    if (wanted === scored) return;
    try {
      scores = await ask("runs/scores", { metric });
      scored = wanted;
      problem = "";
    } catch (error) {
      problem = error instanceof Error ? error.message : String(error);
    }
  }

  function draw() {
    filter.sync();
    const note = problem || (scores ? scores.unsearched : "Reading the runs' metrics…");
    // A redraw would take away text that is being selected.
    const picture = JSON.stringify([all, scored, note, location.hash, isDark()]);
    if (picture === drawn) return;
    drawn = picture;
    const found = filtered(all, state.get("runs") ?? "");
    const ranking = rank.sync(scores, new Set(found.map((run) => run.name)));
    const differing = differingKeys(found);
    const some = found.length < all.length && `${format.count(found.length)} of `;
    fill(tally, some, format.counted(all.length, "run"));
    fill(remark, note);
    fill(actions, chosenActions());
    plot.draw(found, ranking);
    const none = all.length > 0 && notice("No run matches the filter.");
    fill(card, found.length ? table(found, differing, ranking) : none);
  }

  return async () => {
    // Sorting, filtering and ticking do not wait for the server to search the folder again.
    const isAction = shownState !== undefined && shownState !== location.hash;
    if (!isAction) all = await ask("runs/table");
    // A run that is gone has no row in which to untick it, and Compare would still judge it.
    const listed = ticked().filter((name) => all.some((run) => run.name === name));
    if (!isAction && listed.length < ticked().length) setTicked(listed);
    shownState = location.hash;
    // Reading every metric of many runs takes long. Then the table is shown first, and can be used.
    if (!scoring) {
      scoring = score().then(() => {
        scoring = null;
        draw();
      });
      await Promise.race([scoring, new Promise((resolve) => setTimeout(resolve, PATIENCE_MS))]);
      await clickEnded();
    }
    draw();
    if (!all.length) {
      const none = "There are no runs in this folder yet. `tensorvitals demo` makes one.";
      throw new Empty(`${none} ${scores?.unsearched ?? ""}`);
    }
  };
}

function chosenActions() {
  const runs = ticked();
  if (runs.length < 2) {
    return h("span", { class: "faint" }, "Tick several runs to overlay or compare them.");
  }
  /** @param {string} view @param {string} text */
  const button = (view, text) =>
    h("a", { class: "button", href: state.link({ view }), "data-key": view }, h("span", {}, text));
  const [a, b] = format.distinctParts(runs.slice(0, 2));
  const untick = { href: state.link({ run: runs[0], "runs.ticked": null }), "data-key": "untick" };
  return [
    h("a", untick, "Untick all"),
    button("metrics", `Overlay ${runs.length} runs`),
    button("compare", `Compare ${a} with ${b}`),
  ];
}
