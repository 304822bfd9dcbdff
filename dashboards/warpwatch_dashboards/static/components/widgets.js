// The small pieces that pages are made of.

import { h } from "../core/dom.js";
import { UNKNOWN, ago, instant, percent } from "../core/format.js";
import { to } from "../core/route.js";
import { may, needs } from "../core/session.js";

export const link = (segments, text, params) => h("a", { href: to(segments, params) }, text);
export const hostLink = (host, gpu, params) =>
  (host == null ? UNKNOWN : link(["hosts", host], gpu == null ? host : `${host} · GPU ${gpu}`, { gpu, ...params }));
export const workloadLink = (workload) => (workload ? link(["workloads", workload], workload) : UNKNOWN);

export const heading = (title, about, ...actions) =>
  h("header.heading", h(".titles", h("h1", title), about && h(".about", about)), h(".actions", actions));

/** `title` is text, or [text, what goes at its right]. */
export function card(title, ...content) {
  const [text, ...aside] = [title].flat();
  return h("section.card", h("header", h("h2", text), h(".aside", aside)), content);
}

export { sentence } from "../core/dom.js";

export const empty = (title, ...help) => h(".empty", h("strong", title), h("p", help));
export const note = (...text) => h("p.note", text);
export const tile = (label, value, detail) => h(".tile", h(".label", label), h(".value", value), h(".detail", detail));

/** Each tone has a shape as well as a colour: "good", "warn", "bad", "busy" or "plain". */
export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);

export const meter = (pct, text = percent(pct)) => (pct == null ? UNKNOWN :
  h("span.meter", h("span.track", h("span", { style: { width: `${Math.min(100, pct)}%` } })), h("span", text)));

export const facts = (pairs) =>
  h("dl.facts", pairs.filter(([, value]) => value != null && value !== "").map(([name, value]) => [h("dt", name), h("dd", value)]));

export const when = (time) => (time ? h("time", { datetime: time, title: instant(time) }, ago(time)) : UNKNOWN);
setInterval(() => document.querySelectorAll("time").forEach((node) => (node.textContent = ago(node.dateTime))), 15000);

/** Links that switch between views: [text, href, isCurrent]. */
export const tabs = (label, items) =>
  h("nav.tabs", { "aria-label": label }, items.map(([text, href, isCurrent]) => h("a", { href, "aria-current": isCurrent && "true" }, text)));

/** `options` are values, or [value, text]. A value that is not among them is added, so that a link's filter shows. */
export function select(attributes, options, value = "") {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (value && !pairs.some(([each]) => String(each) === value)) pairs.push([value, value]);
  return h("select", attributes, pairs.map(([each, text]) => h("option", { value: each, selected: String(each) === value }, text)));
}

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export function toast(text) {
  const node = h(".toast", text);
  document.querySelector(".toasts")?.replaceChildren(node);
  setTimeout(() => node.remove(), 6000);
}

/** A button that shows its failure. Without the role it stays in reach of the keyboard, and says why it is off. */
export function action(text, run, { role = "viewer", primary = false } = {}) {
  const allowed = may(role);
  const onclick = async () => {
    if (!allowed) return toast(needs(role));
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    try {
      await run();
    } catch (error) {
      toast(error.message);
    }
    button.ariaBusy = null;
  };
  const off = allowed ? {} : { "aria-disabled": "true", title: needs(role) };
  const button = h(primary && allowed ? "button.primary" : "button", { type: "button", onclick, ...off }, text, !allowed && h("small", ` (${role}s only)`));
  return button;
}

export async function copy(text) {
  // The clipboard exists only on HTTPS and localhost.
  if (!navigator.clipboard) return void prompt("Copy this:", text);
  await navigator.clipboard.writeText(text);
  toast("Copied.");
}

export const copyable = (text) => h(".copyable", h("pre", text), action("Copy", () => copy(text)));
