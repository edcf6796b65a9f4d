import * as state from "../../state.js";

// What an earlier visit may have left, and would hide the layer.
const LEFT_OVER = [
  ...["signal", "statistic", "slot", "mode", "rank"],
  ...["show", "layers", "levels", "fold", "scroll"],
];

/**
 * The state that opens a layer from another view. A place may also have a `signal` (a probe's too),
 * a `slot` (a head or an expert), a `statistic`, a `mode` and a `rank`. If the layer lacks the signal,
 * `seek` lets the view choose another. A zoom stays only if it has the step.
 * @param {state.Values & {layer: string | null, step?: number | null}} place
 * @returns {state.Values}
 */
export function inLayers(place) {
  const [from, to] = [state.number("from") ?? -Infinity, state.number("to") ?? Infinity];
  const isInZoom = typeof place.step === "number" && from <= place.step && place.step <= to;
  const zoom = isInZoom ? {} : { from: null, to: null };
  const cleared = Object.fromEntries(LEFT_OVER.map((key) => [key, null]));
  return { ...cleared, ...zoom, ...place, view: "layers", seek: 1 };
}
