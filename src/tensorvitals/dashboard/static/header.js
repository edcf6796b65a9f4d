// The bar at the top: the views, the chosen runs, and the theme.

import { isOffline } from "./api.js";
import { fill, h, svg } from "./dom.js";
import * as state from "./state.js";
import { isDark, runColor } from "./theme.js";

const MOST_CHIPS = 4;

/**
 * @param {HTMLElement} bar
 * @param {import("./views.js").View[]} views
 * @param {string} shown
 * @param {Record<string, {state: string}>} pulses
 */
export function drawHeader(bar, views, shown, pulses) {
  const runs = state.all("run");
  const tabs = views.map(({ id, title }, index) => {
    const attributes = { href: state.link({ view: id }), title: `Press ${index + 1}` };
    return h("a", { ...attributes, "aria-current": id === shown && "page", "data-key": id }, title);
  });
  const chips = runs.slice(0, MOST_CHIPS).map((run) => chip(run, runs, pulses[run]?.state));
  const more = runs.length > MOST_CHIPS && `+${runs.length - MOST_CHIPS}`;
  fill(
    bar,
    h("span", { class: "brand" }, logo(), h("span", {}, "tensorvitals")),
    h("nav", { "aria-label": "Views" }, tabs),
    h(
      "div",
      { class: "chips" },
      chips,
      more && h("a", { href: state.link({ view: "runs" }) }, more),
    ),
    h(
      "button",
      {
        type: "button",
        class: "quiet",
        "aria-label": `Use the ${isDark() ? "light" : "dark"} theme`,
        "data-key": "theme",
        onclick: () => state.set({ theme: isDark() ? "light" : "dark" }),
      },
      "◐",
    ),
  );
}

/** @param {string} run @param {string[]} runs @param {string | undefined} runState */
function chip(run, runs, runState) {
  const others = runs.filter((other) => other !== run);
  const toFront = { href: state.link({ run: [run, ...others] }), "data-key": `focus ${run}` };
  const drop = { href: state.link({ run: others }), "aria-label": `Drop ${run}` };
  return h(
    "span",
    { class: run === runs[0] ? "chip focus" : "chip", title: run },
    h("i", { class: "dot", style: `background:${runColor(run)}` }),
    h("a", { class: "name", ...toFront }, run),
    runState === "running" && !isOffline && h("span", { class: "badge running" }, "live"),
    others.length > 0 && h("a", drop, "×"),
  );
}

function logo() {
  const path = svg("path", { d: "M2 18h7l4-11 5 19 4-10h8" });
  return svg("svg", { viewBox: "0 0 32 32", "aria-hidden": "true" }, path);
}
