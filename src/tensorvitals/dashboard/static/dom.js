// Builds elements. Strings always become text nodes: nothing here or in a view parses HTML.

import { Empty } from "./api.js";

/** @typedef {Node | string | number | null | undefined | false} Child */
/** @typedef {string | number | boolean | null | undefined | ((event: never) => unknown)} Attribute */

const ELIDED_TAIL = 10;

/**
 * An attribute such as `onclick` takes a listener. One that is null or false is left out.
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Record<string, Attribute>} [attributes]
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return equipped(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} K
 * @param {K} tag
 * @param {Record<string, Attribute>} [attributes]
 * @param {(Child | Child[])[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return equipped(element, attributes, children);
}

/**
 * Replace the children. Focus stays on its element if that is still there. Otherwise it moves to the
 * one with the same `data-key`, or else the same kind and text, so that a redraw does not throw a
 * keyboard user back to the top. Each `.scrolls` keeps its position.
 * @param {Element} parent
 * @param {(Child | Child[])[]} children
 */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const place = focused ? alike(parent, focused).indexOf(focused) : -1;
  const scrolled = [...parent.querySelectorAll(".scrolls")].map((one) => ({
    left: one.scrollLeft,
    top: one.scrollTop,
  }));
  parent.replaceChildren(...nodes(children));
  const heir = focused && (focused.isConnected ? focused : alike(parent, focused)[place]);
  if (heir instanceof HTMLElement || heir instanceof SVGElement)
    heir.focus({ preventScroll: true });
  if (scrolled.some(({ left, top }) => left || top)) {
    for (const [at, one] of parent.querySelectorAll(".scrolls").entries())
      one.scrollTo(scrolled[at]);
  }
}

/** @param {Element} parent @param {Element} element */
function alike(parent, element) {
  const key = element.getAttribute("data-key");
  if (key) return [...parent.querySelectorAll(`[data-key="${CSS.escape(key)}"]`)];
  const ofKind = [...parent.querySelectorAll(element.localName)];
  return ofKind.filter((one) => one.textContent === element.textContent);
}

/** A placeholder for content that is missing or failed to load. @param {unknown} reason */
export function notice(reason) {
  const isEmpty = reason instanceof Empty || typeof reason === "string";
  const message = reason instanceof Error ? reason.message : String(reason);
  const attributes = isEmpty ? { class: "notice" } : { class: "notice error", role: "alert" };
  return h("p", attributes, withCode(message));
}

/** Text that is cut in the middle where it does not fit, since names often differ at the end. @param {string} text */
export function elided(text) {
  const letters = [...text];
  const parts = [letters.slice(0, -ELIDED_TAIL), letters.slice(-ELIDED_TAIL)];
  return h(
    "span",
    { class: "elided" },
    parts.map((part) => h("span", {}, part.join(""))),
  );
}

/** Set what is in backticks as code. @param {string} text */
export function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Record<string, Attribute>} attributes
 * @param {(Child | Child[])[]} children
 */
function equipped(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    } else if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  element.append(...nodes(children));
  return element;
}

/** @param {(Child | Child[])[]} children */
function nodes(children) {
  return children
    .flat()
    .filter((child) => child !== null && child !== undefined && child !== false)
    .map((child) => (child instanceof Node ? child : String(child)));
}
