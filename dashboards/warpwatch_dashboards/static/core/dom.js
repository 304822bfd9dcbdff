// Builds the DOM. A string only ever becomes a text node, so no name from the fleet is read as HTML.

import { placeOf } from "./focus.js";

const MESSAGES = ".problem, .banner, .toast, .note";

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

/** One of the collector's sentences, in which names stand between backticks. */
export const sentence = (text) => text?.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

// The span keeps a sentence in one piece in a flex box.
const asSentence = (child) => (typeof child === "string" && child.includes("`") ? h("span", sentence(child)) : child);

/** h("a.button", {href, onclick}, "text", child, [children]). The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, ...children);
}

/** A string that goes straight into a message is a `sentence`. */
export function fill(node, ...children) {
  node.replaceChildren(...(node.matches(MESSAGES) ? present(children).map(asSentence) : present(children)));
  return node;
}

/** Like `fill`, but the keyboard's place and sideways scrolling survive. */
export function refill(node, ...children) {
  const scrollers = () => [...node.querySelectorAll(".scroll")], offsets = scrollers().map((each) => each.scrollLeft);
  const restoreFocus = node.contains(document.activeElement) ? placeOf(document.activeElement) : null;
  fill(node, ...children);
  restoreFocus?.();
  scrollers().forEach((each, at) => offsets[at] && (each.scrollLeft = offsets[at]));
}

/** Calls `draw(width)` once the node is laid out, and whenever its width changes. */
export function whenSized(node, draw) {
  let drawn = 0;
  const observer = new ResizeObserver(() => {
    if (!node.isConnected && drawn) observer.disconnect();
    else if (node.clientWidth && node.clientWidth !== drawn) draw((drawn = node.clientWidth));
  });
  observer.observe(node);
  return node;
}

export function penFor(canvas, width, height) {
  Object.assign(canvas, { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

const scripts = new Map();

export function loadScript(src) {
  if (!scripts.has(src)) {
    scripts.set(src, new Promise((onload, reject) => {
      const onerror = () => scripts.delete(src) && reject(new Error(`Could not load ${src}. Reload the page.`));
      document.head.append(h("script", { src, onload, onerror }));
    }));
  }
  return scripts.get(src);
}
