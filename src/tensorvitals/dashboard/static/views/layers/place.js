import * as state from "../../state.js";

/**
 * The state that opens a layer from another view. What was left of an earlier visit would hide it:
 * a filter, a mode, a rank, or a zoom that lacks the step.
 * @param {state.Values & {layer: string | null, step?: number | null}} place
 * @returns {state.Values}
 */
export function inLayers(place) {
  const [from, to] = [state.number("from") ?? -Infinity, state.number("to") ?? Infinity];
  const isInZoom = typeof place.step === "number" && from <= place.step && place.step <= to;
  const zoom = isInZoom ? {} : { from: null, to: null };
  return { layers: null, mode: null, rank: null, ...zoom, ...place, view: "layers" };
}
