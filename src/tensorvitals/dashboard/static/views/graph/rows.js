// Spreads each row from left to right, so that lines run straight and seldom cross.

/** @typedef {{x: number, width: number, above: Spot[], below: Spot[]}} Spot A box, or a passing line. */

const [GAP, LANE_GAP] = [16, 11];
const BOX_WEIGHT = 1000; // lines give way to boxes

/** Set each spot's middle, and return the width of it all. @param {Spot[][]} rows */
export function arrange(rows) {
  for (const side of /** @type {const} */ (["above", "below", "above"])) {
    for (const row of side === "above" ? rows : rows.toReversed()) {
      for (const spot of row) spot.x = wanted(spot, spot[side]);
      row.sort((a, b) => Math.round(a.x - b.x) || Math.sign(b.width) - Math.sign(a.width));
      spread(row);
    }
  }
  const spots = rows.flat();
  const left = spots.reduce((x, spot) => Math.min(x, spot.x - spot.width / 2), Infinity);
  for (const spot of spots) spot.x -= left;
  return spots.reduce((x, spot) => Math.max(x, spot.x + spot.width / 2), 0);
}

/** A box follows boxes, and a line follows itself. @param {Spot} spot @param {Spot[]} neighbours */
function wanted(spot, neighbours) {
  const alike = neighbours.filter((one) => Boolean(one.width) === Boolean(spot.width));
  const followed = alike.length ? alike : neighbours;
  return followed.length ? followed.reduce((sum, { x }) => sum + x, 0) / followed.length : spot.x;
}

/** Move spots that overlap apart, as little as can be: they join, and settle at their mean.
 * @param {Spot[]} row
 */
function spread(row) {
  /** @type {{start: number, weight: number, count: number}[]} */
  const groups = [];
  let offset = 0;
  const offsets = row.map((spot, at) => {
    const before = row[at - 1];
    if (before)
      offset += (before.width + spot.width) / 2 + (before.width && spot.width ? GAP : LANE_GAP);
    const group = { start: spot.x - offset, weight: spot.width ? BOX_WEIGHT : 1, count: 1 };
    for (let last = groups.at(-1); last && last.start > group.start; last = groups.at(-1)) {
      groups.pop();
      group.start += ((last.start - group.start) * last.weight) / (last.weight + group.weight);
      group.weight += last.weight;
      group.count += last.count;
    }
    groups.push(group);
    return offset;
  });
  const starts = groups.flatMap(({ start, count }) => Array(count).fill(start));
  for (const [at, spot] of row.entries()) spot.x = starts[at] + offsets[at];
}
