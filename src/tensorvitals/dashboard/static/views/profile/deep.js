// What a deep profile adds: layers, ops, fusion and buckets.

import { url } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import * as state from "../../state.js";
import { inLayers } from "../layers/place.js";
import { bar, card, duration, keyed, percent, table } from "./parts.js";

/** @typedef {import("./types.js").Performance} Performance */
/** @typedef {import("./types.js").Deep} Deep */

const [FEW, MANY] = [12, 500];

/** @param {Deep} deep @param {NonNullable<Performance["profile"]>} profile */
export function caption(deep, { missing_ranks, steps_since }) {
  const facts = [
    `${format.steps(deep.first_step, deep.last_step)}, taken ${format.date(deep.started)}`,
    steps_since > 0 && `${format.counted(steps_since, "step")} ago`,
    deep.predates_resume && "before the run was resumed",
    missing_ranks.length > 0 && `without rank ${missing_ranks.join(", ")}`,
    `${duration(deep.total_seconds)} in ${format.counted(deep.executions, "execution")} of ` +
      `${format.counted(deep.distinct_ops, "op")} on ${format.counted(deep.streams, "stream")}`,
  ];
  const href = url("profile/timeline", { run: state.run() });
  return [
    h("span", { class: "faint" }, facts.filter(Boolean).join(" · ")),
    h(
      "a",
      { class: "button push", href, download: true, "data-key": "timeline" },
      "Timeline for Perfetto",
    ),
  ];
}

/** @param {Deep} deep @param {Performance["costs"]} costs @param {(name: string) => boolean} matches */
export function layersCard(deep, costs, matches) {
  const costOf = new Map(costs?.modules.map((cost) => [cost.name, cost]));
  const modules = deep.modules
    .map((one) => ({ ...one, seconds: one.own_forward_seconds + one.own_backward_seconds }))
    .filter((one) => one.seconds > 0 && (matches(one.name) || matches(one.type)))
    .sort((a, b) => b.seconds - a.seconds);
  const shown = modules.slice(0, state.get("profile.all") ? MANY : FEW);
  const rows = shown.map((one) => {
    const href = state.link(inLayers({ layer: one.name }));
    const times = { forward: one.own_forward_seconds, backward: one.own_backward_seconds };
    // A container's costs include its children, but its time here does not.
    const cost = costOf.get(one.name)?.is_leaf ? costOf.get(one.name) : undefined;
    return [
      [
        h("a", { href, "data-key": `layer ${one.name}` }, format.layer(one.name)),
        h("span", { class: "faint" }, ` ${one.type}`),
      ],
      bar(times, shown[0].seconds),
      duration(one.seconds),
      percent(one.seconds / deep.step_seconds),
      cost && format.number((cost.forward_flops + cost.backward_flops) / 1e6, 3),
      cost && format.bytes(cost.forward_bytes + cost.backward_bytes),
      cost && format.bytes(cost.activation_bytes),
      cost?.bound,
      typeof cost?.share_of_peak === "number" && percent(cost.share_of_peak),
    ];
  });
  const phases = [...keyed("forward"), " ", ...keyed("backward")];
  const headings = [
    "layer",
    phases,
    "own time",
    "of step",
    "MFLOPs",
    "moved",
    "kept",
    "bound by",
    "of peak",
  ];
  const all = { href: state.link({ "profile.all": 1 }), "data-key": "all" };
  return card(
    "Layers",
    table(headings, rows),
    shown.length === FEW && modules.length > FEW && h("a", all, `Show more of ${modules.length}`),
    costs?.not_traced && h("p", { class: "faint" }, `Costs are not known. ${costs.not_traced}`),
  );
}

/** @param {Deep} deep */
export function opsCard({ ops }) {
  const shown = ops.slice(0, FEW).map((op) => {
    const { forward_seconds: forward, backward_seconds: backward } = op;
    const parts = { forward, backward, optimizer: op.optimizer_seconds, other: op.other_seconds };
    return { op, parts, seconds: Object.values(parts).reduce((sum, one) => sum + one) };
  });
  const rows = shown.map(({ op, parts, seconds }) => [
    op.name,
    bar(parts, shown[0].seconds),
    duration(seconds),
    format.number(op.calls),
  ]);
  const phases = ["forward", "backward", "optimizer"].flatMap((part) => [...keyed(part), " "]);
  return card("Ops", table(["op", phases, "time", "calls"], rows));
}

/** @param {Performance["fusion"]} fusion */
export function fusionCard(fusion) {
  const rows = fusion?.groups
    .slice(0, FEW / 2)
    .map((group) => [
      [group.ops.join(", "), h("div", { class: "faint" }, format.layer(group.modules[0]))],
      group.phase,
      format.number(group.count),
      duration(group.saved_seconds),
    ]);
  if (!rows?.length) return null;
  const hint = h(
    "p",
    { class: "faint" },
    h("code", {}, "tensorvitals profile --verify"),
    " measures the best.",
  );
  return card("Fusion", table(["ops", "phase", "times", "estimated gain"], rows), hint);
}

/** @param {Performance["buckets"]} buckets */
export function bucketsCard(buckets) {
  if (!buckets) return null;
  const { plan, why_unknown } = buckets;
  if (!plan) return card("All-reduce buckets", h("p", { class: "faint" }, why_unknown));
  const rows = [plan.present, ...plan.candidates].map((one) => [
    one === plan.present ? "as now" : format.number(one.cap_mb),
    one.sizes_mb.length,
    duration(one.step_seconds),
    duration(one.exposed_seconds),
  ]);
  return card(
    "All-reduce buckets",
    table(["bucket_cap_mb", "buckets", "predicted step", "of that, exchange"], rows),
  );
}
