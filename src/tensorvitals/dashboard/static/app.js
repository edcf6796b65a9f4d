// Shows the view that the URL names, and keeps it up to date.

import { ask, Empty, isOffline } from "./api.js";
import { clickEnded } from "./click.js";
import { paused } from "./controls.js";
import { fill, h, notice } from "./dom.js";
import { counted } from "./format.js";
import { header } from "./header.js";
import * as state from "./state.js";
import { isDark, onSystemChange } from "./theme.js";
import { loadTimelines } from "./timeline.js";
import { VIEWS } from "./views.js";

const PULSE_MS = 1500;
const MOST_WARNINGS = 3;

const views = VIEWS.filter((view) => view.worksOffline || !isOffline);
const bar = header(views);
const pause = paused();
const lost = h("div", { class: "lost" });
const damage = h("div", { class: "lost damage", role: "status" });
const message = h("div");
const main = h("main", { "aria-busy": "true" });
document.body.append(bar.element, lost, damage, main, pause.element);

/** @type {Record<string, import("./header.js").Pulse>} */
let pulses = {};
/** The folder's runs, latest first. Up to date only where they are needed. @type {string[]} */
let names = [];
/** @type {{id: string, root: HTMLElement, update: ReturnType<import("./views.js").Open>} | undefined} */
let shown;
let isUpdating = false;
let isStale = false;

function chosenView() {
  const id = state.get("run") === null ? "runs" : state.get("view");
  return views.find((view) => view.id === id) ?? views.find((view) => view.id === "overview");
}

/** Draw what lies around the view. */
function drawFrame() {
  const view = chosenView();
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  bar.draw(view?.id ?? "", pulses);
  const isLive = !isOffline && state.all("run").some((run) => pulses[run]?.state === "running");
  pause.sync((isLive && view?.pausedBy) || []);
}

/** @param {boolean} [isAsked] A background refresh shows no progress indicator; a user's action does. */
async function refresh(isAsked = true) {
  if (isAsked) main.setAttribute("aria-busy", "true");
  clickEnded().then(drawFrame);
  isStale = true;
  if (isUpdating) return;
  isUpdating = true;
  while (isStale) {
    await clickEnded();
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
      if (view.offersRuns) await listRuns();
    }
    if (runs.some((run) => !Object.hasOwn(pulses, run))) await takePulse();
    if (!view.spansFolder && pulses[state.run()]?.state === "deleted") {
      throw new Empty(`The run ${state.run()} has been deleted or renamed. Choose one under Runs.`);
    }
    if (!view.spansFolder) await loadTimelines(pulses);
    shown.root.classList.replace("failed", "retried");
    const stamps = state.all("run").map((run) => [run, pulses[run]?.state, pulses[run]?.stamp]);
    await shown.update(JSON.stringify(stamps), names);
    shown.root.classList.remove("retried");
    fill(message);
  } catch (error) {
    // What seems never to have been recorded may be in a damaged file.
    if (error instanceof Empty) await takePulse().catch(() => {});
    const isInDoubt = error instanceof Empty && !view.spansFolder && damageOf(state.run()).length;
    shown?.root.classList.remove("retried");
    shown?.root.classList.add("failed");
    fill(message, notice(isInDoubt ? `In what can be read: ${error.message}` : error));
  }
  const damaged = view.spansFolder ? [] : state.all("run").filter((run) => damageOf(run).length);
  fill(damage, damaged.slice(0, MOST_WARNINGS).map(damageWarning));
}

/** @param {string} run */
function damageOf(run) {
  return Object.entries(pulses[run]?.damage ?? {});
}

/** @param {string} run */
function damageWarning(run) {
  const files = damageOf(run).map(([file, why]) => `${file}: ${why}`);
  const text = `${run} has ${counted(files.length, "damaged file")}, so some of it may be missing here.`;
  return h("p", { class: "notice", title: files.join("\n") }, text);
}

/** Return whether a chosen run has changed. */
async function takePulse() {
  const before = JSON.stringify(pulses);
  pulses = await ask("runs/pulse", { run: state.all("run") });
  if (before === JSON.stringify(pulses)) return false;
  drawFrame();
  return true;
}

/** Return whether the folder's runs have changed. If none is chosen, choose the latest. */
async function listRuns() {
  const before = JSON.stringify(names);
  /** @type {{names: string[]}} */
  const answer = await ask("runs/names").catch(() => ({ names }));
  names = answer.names;
  if (state.get("run") === null) state.set({ run: names[0] });
  return before !== JSON.stringify(names);
}

async function follow() {
  const began = performance.now();
  if (!document.hidden && !isUpdating) {
    try {
      const wasLost = lost.hasChildNodes();
      const needsNames = state.get("run") === null || chosenView()?.offersRuns;
      const changes = [needsNames && (await listRuns()), await takePulse(), wasLost];
      fill(lost);
      if (changes.some(Boolean) || chosenView()?.spansFolder) await refresh(false);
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
  // Prefetch the view's code while the server lists runs. Opening it reports a failure.
  const named = views.find((view) => view.id === (state.get("view") ?? "overview"));
  named?.load().catch(() => {});
  if (state.get("run") === null) await listRuns();
  state.onChange(refresh);
  onSystemChange(() => refresh());
  addEventListener("resize", drawFrame);
  addEventListener("keydown", onKey);
  await refresh();
  if (!isOffline) setTimeout(follow, PULSE_MS);
}

start();
