// Shows the view that the URL names, and keeps it up to date.

import { ask, isOffline } from "./api.js";
import { fill, h, notice } from "./dom.js";
import { drawHeader } from "./header.js";
import { sweep } from "./plot.js";
import * as state from "./state.js";
import { isDark, onSystemChange } from "./theme.js";
import { VIEWS } from "./views.js";

const PULSE_MS = 1500;

const views = VIEWS.filter((view) => view.worksOffline || !isOffline);
const bar = h("header");
const lost = h("div", { class: "lost" });
const message = h("div");
const main = h("main", { "aria-busy": "true" });
document.body.append(bar, lost, main);

/** @type {Record<string, {state: string, stamp: string}>} */
let pulses = {};
/** @type {{id: string, root: HTMLElement, update: (stamp: string) => Promise<void>} | undefined} */
let shown;
let isUpdating = false;
let isStale = false;

function chosenView() {
  const id = state.get("run") === null ? "runs" : state.get("view");
  return views.find((view) => view.id === id) ?? views.find((view) => view.id === "overview");
}

/** @param {boolean} [isAsked] New data comes in quietly; what the user asked for shows progress. */
async function refresh(isAsked = true) {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  drawHeader(bar, views, chosenView()?.id ?? "", pulses);
  if (isAsked) main.setAttribute("aria-busy", "true");
  isStale = true;
  if (isUpdating) return;
  isUpdating = true;
  while (isStale) {
    isStale = false;
    await update();
  }
  isUpdating = false;
  main.setAttribute("aria-busy", "false");
}

async function update() {
  const view = chosenView() ?? views[0];
  document.title = [state.run(), view.title, "tensorvitals"].filter(Boolean).join(" · ");
  const runs = state.all("run");
  try {
    if (shown?.id !== view.id) {
      shown = undefined;
      fill(message);
      fill(main, message);
      const { open } = await view.load();
      const root = main.appendChild(h("div", { class: `view ${view.id}` }));
      shown = { id: view.id, root, update: open(root) };
    }
    if (runs.some((run) => !Object.hasOwn(pulses, run))) await takePulse();
    shown.root.classList.remove("failed");
    await shown.update(JSON.stringify(runs.map((run) => [run, pulses[run]])));
    fill(message);
  } catch (error) {
    shown?.root.classList.add("failed");
    fill(message, notice(error));
  }
  sweep();
}

/** Return whether a chosen run has changed. */
async function takePulse() {
  const before = JSON.stringify(pulses);
  pulses = await ask("runs/pulse", { run: state.all("run") });
  if (before === JSON.stringify(pulses)) return false;
  drawHeader(bar, views, chosenView()?.id ?? "", pulses);
  return true;
}

async function follow() {
  const began = performance.now();
  if (!document.hidden && !isUpdating) {
    try {
      const wasLost = lost.hasChildNodes();
      const hasChanged = await takePulse();
      fill(lost);
      if (hasChanged || wasLost || chosenView()?.spansFolder) await refresh(false);
    } catch (error) {
      fill(lost, notice(error));
    }
  }
  // The server may share its machine with the training, so it is left idle most of the time.
  setTimeout(follow, Math.max(PULSE_MS, 4 * (performance.now() - began)));
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const typing = "input:not([type=checkbox], [type=range]), select, textarea";
  const isTyping = event.target instanceof Element && event.target.matches(typing);
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const view = /^\d$/.test(event.key) && views[Number(event.key) - 1];
  const filter = main.querySelector("input[type=search]");
  if (view) state.set({ view: view.id }, { push: true });
  else if (event.key === "/" && filter instanceof HTMLElement) {
    event.preventDefault();
    filter.focus();
  }
}

async function start() {
  // Its code comes while the server looks for runs. A failure shows when it is opened.
  const named = views.find((view) => view.id === (state.get("view") ?? "overview"));
  named?.load().catch(() => {});
  if (state.get("run") === null) {
    /** @type {{names: string[]}} */
    const { names } = await ask("runs/names").catch(() => ({ names: [] }));
    state.set({ run: names[0] });
  }
  state.onChange(refresh);
  onSystemChange(() => refresh());
  addEventListener("keydown", onKey);
  await refresh();
  if (!isOffline) setTimeout(follow, PULSE_MS);
}

start();
