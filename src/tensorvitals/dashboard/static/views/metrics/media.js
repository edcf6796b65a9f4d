// How each kind of media looks.

import { fill, h, notice } from "../../dom.js";
import * as format from "../../format.js";
import { plot } from "../../plot.js";
import { runStyle, styleAt } from "../../theme.js";

/** @template T @typedef {{key: string, run: string, note: string, item: T}} Piece One thing that a run logged. */

const FEW_CLASSES = 16; // more labels than this are classes only if most of them repeat
const MOST_NAMED_POINTS = 30;

/** @type {Record<string, (pieces: Piece<never>[]) => HTMLElement[]>} */
const FIGURES = {
  image: (pieces) => pieces.map(image),
  text: (pieces) => pieces.map(text),
  tensor: (pieces) => pieces.map(tensor),
  embedding: (pieces) => pieces.map(embedding),
  histogram: (pieces) => [histograms(pieces)],
  pr_curve: (pieces) => [prCurves(pieces)],
};

/** @param {HTMLElement} stage @param {string} kind @param {Piece<{problem?: string}>[]} pieces */
export function showMedia(stage, kind, pieces) {
  const readable = /** @type {Piece<never>[]} */ (pieces.filter(({ item }) => !item.problem));
  const figures = readable.length ? FIGURES[kind](readable) : [];
  const problems = pieces.flatMap(({ item }) => (item.problem ? [new Error(item.problem)] : []));
  fill(stage, figures, problems.map(notice));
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
  const body = h("pre", { tabindex: 0, "data-key": note || "text" }, item.text);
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
  return figure(h("pre", { tabindex: 0, "data-key": note || "tensor" }, lines.join("\n")), [
    note,
    faulty(item, "value"),
  ]);
}

/** @param {Piece<{x: number[], y: number[], shares: number[], labels: string[], has_labels: boolean, shape: number[], not_finite: number}>} piece */
function embedding({ key, run, note, item }) {
  const classes = [...new Set(item.labels)].sort((a, b) =>
    a.localeCompare(b, "en", { numeric: true }),
  );
  const most = Math.min(Math.max(FEW_CLASSES, item.labels.length / 2), item.labels.length - 1);
  const hasClasses = item.has_labels && classes.length <= most;
  const isNamed = item.has_labels && !hasClasses && item.labels.length <= MOST_NAMED_POINTS;
  const points = item.labels.map((text, at) => ({ x: item.x[at], y: item.y[at], text }));
  const traces = hasClasses
    ? classes.map((name, index) => ({
        name,
        ...styleAt(index),
        points: points.filter(({ text }) => text === name),
      }))
    : [{ name: run, ...runStyle(run), points }];
  const percent = Math.round(100 * (item.shares[0] + item.shares[1]));
  const about = `PCA of ${item.shape[1]} dimensions, ${percent}% of the variance`;
  const chart = plot(traces, { key, kind: "scatter", hasLegend: hasClasses, hasLabels: isNamed });
  return figure(chart, [
    note,
    about,
    someOf(item.x.length, item.shape[0], "vector"),
    faulty(item, "vector"),
  ]);
}

/** @param {Piece<{edges: number[], counts: number[], not_finite: number}>[]} pieces */
function histograms(pieces) {
  const traces = pieces.map(({ run, item: { edges, counts } }) => {
    const corners = counts.flatMap((y, at) => {
      const [from, to] = edges.slice(at, at + 2);
      const text = `${format.counted(Math.round(y), "value")}\nfrom ${format.number(from, 3)} to ${format.number(to, 3)}`;
      // Neighbouring bins can share their corners, so the pointer also needs the middle.
      return [from, from / 2 + to / 2, to].map((x) => ({ x, y, text }));
    });
    const [first, last] = [corners.slice(0, 1), corners.slice(-1)].map((end) =>
      end.map((corner) => ({ ...corner, y: 0 })),
    );
    return { name: run, ...runStyle(run), points: [...first, ...corners, ...last] };
  });
  return figure(
    plot(traces, { key: pieces[0].key, kind: "area" }),
    pieces.flatMap(({ note, item }) => [note, faulty(item, "value")]),
  );
}

/** @param {Piece<{precision: number[], recall: number[], thresholds: number[]}>[]} pieces */
function prCurves(pieces) {
  const traces = pieces.map(({ run, item }) => ({
    name: run,
    ...runStyle(run),
    points: item.thresholds.map((threshold, at) => {
      const [x, y] = [item.recall[at], item.precision[at]];
      const text = `threshold ${format.number(threshold, 3)}\nprecision ${format.number(y, 3)}\nrecall ${format.number(x, 3)}`;
      return { x, y, text };
    }),
  }));
  const notes = ["precision against recall", ...pieces.map(({ note }) => note)];
  return figure(plot(traces, { key: pieces[0].key, kind: "line", span: [0, 1] }), notes);
}

/** @param {HTMLElement} content @param {(string | false | null)[]} notes */
function figure(content, notes) {
  const caption = notes.filter(Boolean).join(" · ");
  return h("figure", {}, content, caption !== "" && h("figcaption", { title: caption }, caption));
}

/** @param {number} shown @param {number} all @param {string} noun */
function someOf(shown, all, noun) {
  return shown < all && `${format.count(shown)} of ${format.counted(all, noun)}`;
}

/** @param {{not_finite: number}} item @param {string} noun */
function faulty({ not_finite }, noun) {
  return not_finite > 0 && `NaN or Inf in ${format.counted(not_finite, noun)}`;
}
