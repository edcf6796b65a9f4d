// Where a heat map's columns and steps lie across its width, in CSS pixels.

/** @typedef {import("../heatmap.js").Options} Options */
/** @typedef {ReturnType<typeof layOut>} Columns */

const TICK_SPACING = 90;
const EDGE = 10; // a tick's text would pass it
const LEAST_GAP = 3; // narrower gaps would only flicker
const WIDEST_SAMPLE = 18;
const SHARE_OF_GAP = 0.3; // that a column takes on each side, so that its colour can be seen

/** @param {Options} options @param {number} width */
export function layOut({ columns: count, span, ...given }, width) {
  const first = Array.from({ length: count }, (_, column) => given.first?.[column] ?? column);
  const last = first.map((step, column) => given.last?.[column] ?? step);
  const [from, to] = span ?? [first[0], last[count - 1]];
  const perStep = width / (to - from + 1);
  const isUneven = !span && first.some((step, column) => step > last[column - 1] + 1);

  /** Return a column's left and right edge. @param {number} column */
  function edgesOf(column) {
    if (!span) {
      const margin = isUneven && width / count > 2 * LEAST_GAP ? 1 : 0;
      return [(column * width) / count + margin, ((column + 1) * width) / count - margin];
    }
    const [left, right] = [first[column], last[column] + 1].map((step) => (step - from) * perStep);
    const gaps = [
      first[column] - (last[column - 1] ?? -Infinity) - 1,
      (first[column + 1] ?? Infinity) - last[column] - 1,
    ].map((steps) => steps * perStep);
    const room = Math.max((WIDEST_SAMPLE - (right - left)) / 2, 0);
    const margin = Math.min(SHARE_OF_GAP * Math.min(...gaps), room);
    const [before, after] = gaps.map((gap) => (gap < LEAST_GAP ? gap / 2 : margin));
    return [Math.max(left - before, 0), Math.min(right + after, width)];
  }
  const edges = first.map((_, column) => edgesOf(column));

  /** Return the middle of a step, if it is on the axis. @param {number | null | undefined} step */
  function xOf(step) {
    if (typeof step !== "number" || !(step >= from && step <= to)) return undefined;
    if (span) return (step - from + 0.5) * perStep;
    const column = last.findIndex((end) => end >= step);
    const within = (step - first[column] + 0.5) / (last[column] - first[column] + 1);
    return ((column + Math.max(within, 0)) * width) / count;
  }

  return {
    first,
    last,
    from,
    to,
    edges,
    xOf,
    /** @param {number} x */
    nearest(x) {
      const after = edges.findIndex(([, right]) => right > x);
      if (after <= 0) return after < 0 ? count - 1 : 0;
      return x - edges[after - 1][1] < edges[after][0] - x ? after - 1 : after;
    },
    /** Return round steps, or those of uneven columns, and where they lie. */
    ticks() {
      if (isUneven) {
        const stride = Math.ceil((count * TICK_SPACING) / width / 2.5);
        const steps = first.filter((_, column) => (count - 1 - column) % stride === 0);
        const all = steps.map((step) => ({ step, x: xOf(step) ?? 0 }));
        return all.filter(({ x }) => x <= width - EDGE);
      }
      const rough = TICK_SPACING / perStep;
      const power = 10 ** Math.floor(Math.log10(Math.max(rough, 1)));
      const spacing = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
      const found = [];
      for (let step = Math.ceil(from / spacing) * spacing; step <= to; step += spacing) {
        found.push({ step, x: xOf(step) ?? 0 });
      }
      return found.filter(({ x }) => x <= width - EDGE);
    },
  };
}
