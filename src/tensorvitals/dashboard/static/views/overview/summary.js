// The summary beside the findings: key figures, layers worth a look, and coverage gaps.

import { h, withCode } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { inLayers } from "../layers/place.js";

/** @typedef {import("./types.js").Report} Report */

const MOST_NAMES = 4;

/** @param {Report} report */
export function headline(report) {
  const { last_step, cost } = report;
  const parts = [
    last_step === null ? "no steps yet" : format.steps(report.first_step, last_step),
    report.ranks > 1 && format.counted(report.ranks, "rank"),
    ...report.losses.map(
      (loss) => `${lossName(loss)} ${format.number(loss.first)} → ${format.number(loss.last)}`,
    ),
    cost && `watching took ${format.number(100 * cost.share, 2)}% of the time`,
    format.bytes(report.disk_bytes),
  ];
  return [
    h("h1", {}, state.run()),
    h("span", { class: `badge ${report.state}` }, report.imported_from ?? report.state),
    parts.map((part) => part && h("span", { class: "faint" }, part)),
  ].flat();
}

/** @param {{name: string, module?: string | null}} loss */
export function lossName({ name, module }) {
  return module ? `${name} (${module})` : name;
}

/** The reward or validation metric, learning rate, gradient norm and speed. @param {Report} report */
export function keyFigures({ headlines, throughput, ranks }) {
  const rows = headlines.map(({ role, name, first, last, median, peak }) => {
    const isProgress = role === "reward" || role === "validation";
    const start = role === "grad_norm" ? { median } : { first };
    const facts = Object.entries({ ...start, [isProgress ? "best" : "peak"]: peak, last });
    const isConstant = [first, median, peak].every((value) => value === last);
    const text = facts.map(([label, value]) => `${label} ${format.number(value)}`).join(" · ");
    return [name, isConstant ? format.number(last) : text];
  });
  if (throughput) {
    const { steps_per_second, samples_per_second, tokens_per_second, mfu } = throughput;
    const about = throughput.is_estimate ? "about " : "";
    const rates = [
      `${format.number(steps_per_second, 3)} steps/s`,
      samples_per_second && `${about}${format.number(samples_per_second, 3)} samples/s`,
      tokens_per_second && `${about}${format.number(tokens_per_second, 3)} tokens/s`,
      mfu && `estimated MFU ${format.number(100 * mfu, 3)}%`,
    ];
    rows.push([ranks > 1 ? "speed of one rank" : "speed", rates.filter(Boolean).join(" · ")]);
  }
  return section(
    "Key figures",
    rows.map(([name, text]) => [
      h("span", { class: "mono" }, name),
      h("div", { class: "faint" }, text),
    ]),
  );
}

/** How the run, or some of its ranks, failed or was stopped. @param {Report} report */
export function ending(report) {
  const lines = report.casualties.map(({ rank, state, last_step, error }) => {
    const when = last_step === null ? "" : ` at step ${format.count(last_step)}`;
    return `rank ${rank} ${state}${when}${error ? `: ${error}` : ""}`;
  });
  if (!lines.length && report.error) lines.push(report.error);
  if (!lines.length && report.state === "killed") {
    lines.push("The process ended without closing the run, as it does after SIGKILL.");
  }
  return section(
    "How it ended",
    lines.map((line) => h("pre", {}, line)),
  );
}

/** @param {Report} report */
export function notableLayers(report) {
  return section(
    "Layers worth a look",
    report.layers.map(({ name, signal, reason }) => {
      const href = state.link(inLayers({ layer: name, signal, step: null }));
      const link = h("a", { href, class: "mono", "data-key": reason }, format.layer(name));
      return [link, h("div", { class: "faint" }, reason)];
    }),
  );
}

/** @param {Report} report */
export function blindSpots(report) {
  const uncovered = report.uncovered.map(({ reason, names, signals }) => {
    const shown = names.slice(0, MOST_NAMES).map(format.layer).join(", ");
    const more = names.length > MOST_NAMES ? ` and ${names.length - MOST_NAMES} more` : "";
    return [`${shown}${more}${signals.length ? ` (${signals.join(", ")})` : ""}`, reason];
  });
  const gaps = report.gaps.map((gap) => [
    `${gap.what}, ${format.steps(gap.step, gap.last_step)}`,
    gap.reason,
  ]);
  const damaged = Object.entries(report.damaged).map(([file, why]) => [file, `damaged: ${why}`]);
  const unreadable = report.unreadable.map((part) => [
    part,
    "no permission: training data is private to the run's owner",
  ]);
  const absent = report.unrecorded_ranks.length
    ? [[`rank ${report.unrecorded_ranks.join(", ")}`, "recorded nothing in this folder"]]
    : [];
  return section(
    "Not seen",
    [...damaged, ...unreadable, ...absent, ...gaps, ...uncovered].map(([what, why]) => [
      h("span", { class: "mono" }, what),
      h("div", { class: "faint" }, withCode(why)),
    ]),
  );
}

/** @param {string} title @param {(Node | Node[])[]} items */
function section(title, items) {
  const list = items.map((item) => h("li", {}, item));
  return list.length > 0 && h("section", { class: "card" }, h("h2", {}, title), h("ul", {}, list));
}
