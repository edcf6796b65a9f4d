// How each kind of media looks.

import { fill, h, notice } from "../../dom.js";
import * as format from "../../format.js";
import { axis, draw, label, sweep } from "../../plot.js";
import { palette, runColor } from "../../theme.js";

/** @template T @typedef {{run: string, note: string, item: T}} Piece One thing that a run logged. */
/** @typedef {import("../../plot.js").Options} Options */
/** @typedef {{element: HTMLElement, draw?: () => Promise<unknown>}} Figure */

const MOST_CLASSES = 16;
const MOST_NAMED_POINTS = 30;
const MARGIN = { l: 40, r: 12, t: 4, b: 22 };

/** @type {Record<string, (pieces: Piece<never>[]) => Figure[]>} */
const FIGURES = {
  image: (pieces) => pieces.map(image),
  text: (pieces) => pieces.map(text),
  tensor: (pieces) => pieces.map(tensor),
  embedding: (pieces) => pieces.map(embedding),
  histogram: (pieces) => [histograms(pieces)],
  pr_curve: (pieces) => [prCurves(pieces)],
};

/** @param {HTMLElement} stage @param {string} kind @param {Piece<{problem?: string}>[]} pieces */
export async function showMedia(stage, kind, pieces) {
  const readable = /** @type {Piece<never>[]} */ (pieces.filter(({ item }) => !item.problem));
  const figures = readable.length ? FIGURES[kind](readable) : [];
  const problems = pieces.flatMap(({ item }) => (item.problem ? [new Error(item.problem)] : []));
  fill(
    stage,
    figures.map((one) => one.element),
    problems.map(notice),
  );
  sweep();
  await Promise.all(figures.map((one) => one.draw?.()));
}

/** @param {Piece<{sources: string[], caption: string | null, count: number, width: number, height: number}>} piece */
function image({ note, item: { sources, caption, count, width, height } }) {
  const columns = Math.min(
    Math.ceil(Math.sqrt((2 * sources.length * height) / width)),
    sources.length,
  );
  const images = sources.map((src) => h("img", { src, alt: caption ?? "A logged image" }));
  const style = `grid-template-columns:repeat(${columns},minmax(0,1fr))`;
  const grid = h(
    "div",
    { class: Math.max(width, height) <= 128 ? "images coarse" : "images", style },
    images,
  );
  return figure(grid, [note, caption, someOf(sources.length, count, "image")]);
}

/** @param {Piece<{text: string, shown: number, count: number}>} piece */
function text({ note, item }) {
  const body = h("pre", { tabindex: 0 }, item.text);
  return figure(body, [note, someOf(item.shown, item.count, "character")]);
}

/** @param {Piece<{dtype: string, shape: number[], statistics: Record<string, number>, not_finite: number, first: format.Float[], count: number}>} piece */
function tensor({ note, item }) {
  const statistics = Object.entries(item.statistics).map(([k, v]) => `${k} ${format.number(v)}`);
  const values = item.first.map((value) => format.number(value));
  const lines = [
    `${item.dtype} [${item.shape.join(" × ")}]`,
    statistics.join("  "),
    `\n${values.join(", ")}${item.count > values.length ? ", …" : ""}`,
  ];
  return figure(h("pre", { tabindex: 0 }, lines.join("\n")), [note, faulty(item, "value")]);
}

/** @param {Piece<{x: number[], y: number[], shares: number[], labels: string[], has_labels: boolean, shape: number[], not_finite: number}>} piece */
function embedding({ run, note, item }) {
  const classes = [...new Set(item.labels)].sort((a, b) =>
    a.localeCompare(b, "en", { numeric: true }),
  );
  const hasClasses =
    item.has_labels && classes.length <= MOST_CLASSES && classes.length < item.labels.length;
  const isNamed = item.has_labels && !hasClasses && item.labels.length <= MOST_NAMED_POINTS;
  const colors = palette();
  const traces = (hasClasses ? classes : [null]).map((name, index) => {
    /** @template T @param {T[]} values */
    const own = (values) => values.filter((_, at) => name === null || item.labels[at] === name);
    const color = name === null ? runColor(run) : colors[index % colors.length];
    return {
      name: label((name ?? "").slice(0, 16)) || " ",
      x: own(item.x),
      y: own(item.y),
      text: own(item.labels).map(label),
      hoverinfo: "text",
      mode: isNamed ? "markers+text" : "markers",
      textposition: "top center",
      cliponaxis: false,
      marker: {
        color,
        size: 5,
        opacity: 0.8,
        symbol: index < colors.length ? "circle" : "diamond-open",
      },
    };
  });
  const bare = axis({ showticklabels: false, fixedrange: false });
  const layout = {
    xaxis: bare,
    yaxis: { ...bare },
    margin: { l: 4, r: 4, t: 12, b: 4 },
    showlegend: hasClasses,
    legend: { font: { size: 10 }, tracegroupgap: 0 },
  };
  const percent = Math.round(100 * (item.shares[0] + item.shares[1]));
  const about = `PCA of ${item.shape[1]} dimensions, ${percent}% of the variance`;
  return chart(traces, layout, [
    note,
    about,
    someOf(item.x.length, item.shape[0], "vector"),
    faulty(item, "vector"),
  ]);
}

/** @param {Piece<{edges: number[], counts: number[], not_finite: number}>[]} pieces */
function histograms(pieces) {
  const traces = pieces.map(({ run, item: { edges, counts } }) => ({
    name: label(run),
    x: edges.flatMap((edge) => [edge, edge]),
    y: [0, ...counts.flatMap((count) => [count, count]), 0],
    mode: "lines",
    fill: "tozeroy",
    fillcolor: `${runColor(run)}33`,
    line: { color: runColor(run), width: 1.2 },
    hovertemplate: "%{y:,.0f} near %{x:.3g}<extra></extra>",
  }));
  const layout = {
    xaxis: axis({ showgrid: false, nticks: 6, tickangle: 0 }),
    yaxis: axis({ rangemode: "tozero", nticks: 5 }),
  };
  return chart(
    traces,
    layout,
    pieces.flatMap(({ note, item }) => [note, faulty(item, "value")]),
  );
}

/** @param {Piece<{precision: number[], recall: number[], thresholds: number[]}>[]} pieces */
function prCurves(pieces) {
  const traces = pieces.map(({ run, item }) => ({
    name: label(run),
    x: item.recall,
    y: item.precision,
    customdata: item.thresholds,
    mode: "lines+markers",
    marker: { size: 3 },
    line: { color: runColor(run), width: 1.4 },
    hovertemplate:
      "threshold %{customdata:.3g}<br>precision %{y:.3f}<br>recall %{x:.3f}<extra></extra>",
  }));
  /** @param {string} name */
  const unit = (name) =>
    axis({ range: [0, 1.03], title: { text: name, standoff: 4, font: { size: 11 } } });
  return chart(
    traces,
    { xaxis: unit("recall"), yaxis: unit("precision") },
    pieces.map(({ note }) => note),
  );
}

/** @param {Options[]} traces @param {Options} layout @param {(string | false | null)[]} notes */
function chart(traces, layout, notes) {
  const plot = h("div", { class: "plot" });
  return { ...figure(plot, notes), draw: () => draw(plot, traces, { margin: MARGIN, ...layout }) };
}

/** @param {HTMLElement} content @param {(string | false | null)[]} notes @returns {Figure} */
function figure(content, notes) {
  const caption = notes.filter(Boolean).join(" · ");
  return {
    element: h(
      "figure",
      {},
      content,
      caption !== "" && h("figcaption", { title: caption }, caption),
    ),
  };
}

/** @param {number} shown @param {number} all @param {string} noun */
function someOf(shown, all, noun) {
  return shown < all && `${format.count(shown)} of ${format.counted(all, noun)}`;
}

/** @param {{not_finite: number}} item @param {string} noun */
function faulty({ not_finite }, noun) {
  return not_finite > 0 && `NaN or Inf in ${format.counted(not_finite, noun)}`;
}
