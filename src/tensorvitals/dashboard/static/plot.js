// The one place that calls plotly.js.

import { h } from "./dom.js";
import { color } from "./theme.js";

/** @typedef {Record<string, unknown>} Options */
/** @typedef {HTMLElement & {on(event: string, listener: (data: never) => void): void}} Plot */

/** @type {Promise<unknown> | undefined} */
let loading;

/** Loaded on first use, since it blocks the page for most of a second. */
function load() {
  loading ??= new Promise((resolve, reject) => {
    if (typeof Plotly !== "undefined") return resolve(null);
    const onerror = () => reject(new Error("plotly.js could not be loaded."));
    document.head.append(h("script", { src: "static/plotly.min.js", onload: resolve, onerror }));
  });
  return loading;
}

/** @type {Set<HTMLElement>} */
const drawn = new Set();
const resizer = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    const width = target.querySelector(".main-svg")?.clientWidth;
    if (contentRect.width && width && Math.abs(width - contentRect.width) > 1) {
      Plotly.relayout(target, { autosize: true });
    }
  }
});

/**
 * Plotly reads tags and entities in every label, and %{…} in hover templates. Pass each name and
 * each logged text through here.
 * @param {string} text
 */
export function label(text) {
  return text.replace(/[&<>%$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
}

/** An axis in the page's style. @param {Options} [options] */
export function axis(options = {}) {
  return {
    automargin: true,
    gridcolor: color("grid"),
    linecolor: color("line"),
    zeroline: false,
    exponentformat: "e",
    ...options,
  };
}

/**
 * Draw into an element that has a height, or update what is there. Listen with `on` of the result.
 * @param {HTMLElement} element
 * @param {Options[]} traces
 * @param {Options} [layout]
 * @returns {Promise<Plot>}
 */
export async function draw(element, traces, layout = {}) {
  await load();
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11 };
  const styled = {
    font: { ...font, color: color("faint") },
    hoverlabel: {
      bgcolor: color("card"),
      bordercolor: color("line"),
      font: { ...font, color: color("text") },
    },
    margin: { l: 44, r: 12, t: 8, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    xaxis: axis(),
    yaxis: axis(),
    ...layout,
  };
  await Plotly.react(element, traces, styled, { displayModeBar: false, showTips: false });
  drawn.add(element);
  resizer.observe(element);
  return /** @type {Plot} */ (element);
}

/** Free the charts that have left the page. */
export function sweep() {
  for (const element of drawn) {
    if (element.isConnected) continue;
    drawn.delete(element);
    resizer.unobserve(element);
    Plotly.purge(element);
  }
}
