// Media of one name, with a slider over the steps in which it was logged.

import { ask, isOffline } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { showMedia } from "./media.js";

/** @param {import("./catalog.js").Entry} entry @returns {import("./board.js").Content} */
export function mediaCard({ name, kind }) {
  const key = `at:${kind}:${name}`;
  /** @type {number[]} */
  let steps = [];
  let drawn = "";
  /** @type {HTMLInputElement} */
  const slider = h("input", {
    type: "range",
    "aria-label": `Step of ${name}`,
    "data-key": key,
    // At its end it names no step, and so follows a live run.
    oninput: () =>
      state.set({ [key]: slider.value === slider.max ? null : steps[slider.valueAsNumber] }),
  });
  const [stage, text] = [h("div", { class: "stage" }), h("output")];
  return {
    body: h("div", {}, stage, h("div", { class: "slider" }, slider, text)),
    tools: h("span"),
    async draw({ runs }, { catalog, rank, isDark }, height) {
      steps = [...new Set([...runs.values()].flat())].sort((a, b) => a - b);
      const step = latestBy(steps, (isOffline ? null : state.number(key)) ?? Infinity) ?? steps[0];
      slider.hidden = isOffline || steps.length < 2;
      slider.max = String(steps.length - 1);
      slider.value = String(steps.indexOf(step));
      slider.ariaValueText = format.steps(step, step);

      const asked = [...runs].flatMap(([run, own]) => {
        const at = latestBy(own, step);
        return at === undefined ? [] : [{ run, at, count: own.filter((one) => one === at).length }];
      });
      const wanted = JSON.stringify([asked, step, catalog.runs, rank, isDark, height]);
      if (drawn === wanted) return;
      const answers = asked.map(async ({ run, at }) => {
        const stamp = catalog.mediaStamps.get(run);
        /** @type {{count: number, items: {problem?: string}[]}} */
        const { count, items } = await ask("media/at", {
          run,
          name,
          kind,
          step: at,
          rank,
          stamp,
        }).catch((error) => {
          if (asked.length === 1) throw error;
          return { count: 1, items: [{ problem: error.message }] };
        });
        const notes = [
          catalog.runs.length > 1 && run,
          at !== step && format.steps(at, at),
          count > items.length && `${items.length} of the ${format.count(count)} in this step`,
        ];
        const note = notes.filter(Boolean).join(" · ");
        return items.map((item, index) => ({ key: `${key} ${run} ${index}`, run, item, note }));
      });
      const pieces = (await Promise.all(answers)).flat();
      stage.style.height = `${height - 24}px`;
      showMedia(stage, kind, pieces);
      // Only now, so that it never names another step than the picture's.
      text.value = format.steps(step, step);
      drawn = wanted;
    },
  };
}

/** @param {number[]} steps @param {number} limit */
function latestBy(steps, limit) {
  return steps.findLast((step) => step <= limit);
}
