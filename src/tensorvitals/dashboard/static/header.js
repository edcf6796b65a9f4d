// The bar at the top: the views, the chosen runs with their states and alarms, and the theme.

import { isOffline } from "./api.js";
import { elided, fill, h, svg } from "./dom.js";
import * as format from "./format.js";
import * as state from "./state.js";
import { isDark, runStyle, swatch } from "./theme.js";

/**
 * @typedef {object} Pulse
 * @property {string} state
 * @property {string} stamp It changes when the run's files do.
 * @property {Record<string, string>} damage
 * @property {{key: string, severity: string, text: string}[]} alarms Errors first.
 */
/** @typedef {{name: string, label: string, pulse?: Pulse, newAlarm?: Pulse["alarms"][0], isNew: boolean}} Run */

// The bar's width without chips, and the width of a chip that can still be read.
const [TAKEN_PX, CHIP_PX] = [900, 190];

/** @param {import("./views.js").View[]} views */
export function header(views) {
  const tabs = views.map(({ title }, index) => h("a", { title: `Press ${index + 1}` }, title));
  const chips = h("div", { class: "chips" });
  const news = h("span", { class: "unseen", role: "status" });
  const onclick = () => state.set({ theme: isDark() ? "light" : "dark" });
  const theme = h("button", { type: "button", class: "quiet", onclick }, "◐");
  const brand = h("span", { class: "brand" }, logo(), h("span", {}, "tensorvitals"));
  const nav = h("nav", { "aria-label": "Views" }, tabs);
  /** Each run's state and alarms as the user last saw them. @type {Map<string, Pulse>} */
  const seen = new Map();

  return {
    element: h("header", {}, brand, nav, chips, news, theme),
    /** @param {string} shown The view. @param {Record<string, Pulse>} pulses */
    draw(shown, pulses) {
      for (const [index, { id }] of views.entries()) {
        tabs[index].href = state.link({ view: id });
        tabs[index].ariaCurrent = id === shown ? "page" : null;
      }
      theme.ariaLabel = `Use the ${isDark() ? "light" : "dark"} theme`;

      const names = state.all("run");
      const labels = format.distinctParts(names);
      const runs = names.map((name, index) => {
        const pulse = !isOffline && Object.hasOwn(pulses, name) ? pulses[name] : undefined;
        if (pulse && (!seen.has(name) || (shown === "overview" && !index))) seen.set(name, pulse);
        const before = seen.get(name);
        const known = before?.alarms.map(({ key }) => key);
        const newAlarm = pulse?.alarms.find(({ key }) => !known?.includes(key));
        return {
          name,
          label: labels[index],
          pulse,
          newAlarm,
          isNew: pulse?.state !== before?.state,
        };
      });
      // Where they do not all fit, a run with news comes before the others.
      const changed = runs.filter((run) => run.newAlarm || run.isNew);
      const room = Math.max(Math.floor((innerWidth - TAKEN_PX) / CHIP_PX), 1);
      const fitting = [...new Set([...runs.slice(0, 1), ...changed, ...runs])].slice(0, room);
      const rest = runs.filter((run) => !fitting.includes(run));
      fill(
        chips,
        runs.filter((run) => fitting.includes(run)).map(chip),
        rest.length > 0 && overflow(rest),
      );
      const said = changed.map((run) => `${run.name}: ${run.newAlarm?.text ?? run.pulse?.state}`);
      if (news.textContent !== said.join(". ")) fill(news, said.join(". "));
    },
  };
}

/** The count of the runs that have no room. If one has news, it shows that and leads there. @param {Run[]} rest */
function overflow(rest) {
  const count = `+${rest.length}`;
  const run = rest.find((one) => one.newAlarm) ?? rest.find((one) => one.isNew);
  if (!run) {
    const title = rest.map(({ name }) => name).join("\n");
    return h("a", { href: state.link({ view: "runs" }), title, "data-key": "rest" }, count);
  }
  const link = {
    class: `badge ${run.newAlarm ? "new" : run.pulse?.state}`,
    href: state.link({ run: [run.name, ...without(run.name)], view: "overview" }),
    title: run.name,
    "data-key": "rest",
  };
  return h("a", link, `${count}: ${run.newAlarm ? "new alarm" : run.pulse?.state}`);
}

/** @param {string} name */
function without(name) {
  return state.all("run").filter((other) => other !== name);
}

/** @param {Run} run */
function chip({ name, label, pulse, newAlarm, isNew }) {
  const others = without(name);
  const isFocus = name === state.run();
  const toFront = { run: [name, ...others] };
  const drop = { href: state.link({ run: others }), "aria-label": `Drop ${name}` };
  const alarm = newAlarm ?? pulse?.alarms[0];
  const isPlain =
    pulse?.state === "imported" || (pulse?.state === "finished" && !isFocus && !isNew);
  const stateText = pulse?.state === "running" ? "live" : pulse?.state;
  return h(
    "span",
    { class: isFocus ? "chip focus" : "chip", title: name },
    swatch(runStyle(name)),
    h(
      "a",
      { class: "name", href: state.link(toFront), "aria-label": name, "data-key": `focus ${name}` },
      elided(label),
    ),
    pulse && !isPlain && h("span", { class: `badge ${pulse.state}` }, stateText),
    alarm &&
      h(
        "a",
        {
          class: `badge alarm ${alarm.severity} ${newAlarm ? "new" : ""}`,
          href: state.link({ ...toFront, view: "overview" }),
          title: alarm.text,
          "data-key": `alarm ${name}`,
        },
        newAlarm ? "new alarm" : "alarm",
      ),
    others.length > 0 && h("a", { ...drop, "data-key": `drop ${name}` }, "×"),
  );
}

function logo() {
  const path = svg("path", { d: "M2 18h7l4-11 5 19 4-10h8" });
  return svg("svg", { viewBox: "0 0 32 32", "aria-hidden": "true" }, path);
}
