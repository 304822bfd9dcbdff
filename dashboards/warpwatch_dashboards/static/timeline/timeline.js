// A zoomable timeline on a canvas. It needs no stylesheet, and runs under a strict Content-Security-Policy.
//
//   const timeline = new Timeline(element, (startNs, endNs, widthPx) => promiseOfWindow);
//   timeline.show(startNs, endNs); timeline.showGap(gapOfTheReport); timeline.destroy();
//
// The first request has null edges, for the whole trace. warpwatch_analysis/profiles/timeline.py describes a window;
// one that is wider or finer than asked for is fine. Light or dark follows the element's text colour.

import { AXIS, FONT, HEADING, ROW, causeName, duration, instant, styleOf } from "./look.js";
import { Painter, firstAbove } from "./painter.js";
import { isLauncher, isOnGpu, nearestEvent, rowsOf } from "./rows.js";

const MIN_SPAN_NS = 200, SETTLE_MS = 80;
const HELP = "Drag or ← → to move; Ctrl+wheel, double-click or + − to zoom; 0 for all; " +
  "↑ ↓ pick a lane, n and p step through it, Enter zooms to the event; Esc unmarks a gap.";

function add(parent, tag, style = {}, text = "") {
  const node = parent.appendChild(document.createElement(tag));
  Object.assign(node.style, style);
  node.textContent = text;
  return node;
}

export class Timeline {
  constructor(element, supply) {
    Object.assign(this, { element, supply, data: null, rows: [], chosen: null, anchor: null, gap: null, request: 0 });
    this.listening = new AbortController();
    this.build();
    this.listen();
    this.fetch(null, null);
  }

  build() {
    const muted = { font: FONT, opacity: ".8" };
    this.root = add(this.element, "div");
    const bar = add(this.root, "div", { display: "flex", flexWrap: "wrap", gap: "6px", alignItems: "center" });
    const actions = [["Zoom in", () => this.zoom(0.5)], ["Zoom out", () => this.zoom(2)], ["Show all", () => this.showAll()]];
    for (const [text, action] of actions) Object.assign(add(bar, "button", {}, text), { type: "button", onclick: action });
    this.legend = add(bar, "div", { font: FONT, display: "flex", flexWrap: "wrap", gap: "2px 14px", marginLeft: "8px" });
    // The canvas is as tall as what shows, and stays put while a spacer scrolls.
    this.scroller = add(this.root, "div", { maxHeight: "70vh", overflowY: "auto", margin: "8px 0" });
    this.spacer = add(this.scroller, "div");
    this.canvas = add(this.spacer, "canvas", { position: "sticky", top: "0", display: "block", width: "100%", touchAction: "pan-y" });
    this.scroller.tabIndex = 0;
    this.scroller.setAttribute("role", "application");
    this.scroller.setAttribute("aria-label", `Timeline. ${HELP}`);
    this.status = add(this.root, "div", { font: FONT, minHeight: "2.8em", overflowWrap: "anywhere" }, "Loading…");
    this.status.setAttribute("role", "status");
    this.help = add(this.root, "div", muted, HELP);
    this.painter = new Painter(this.canvas);
  }

  listen() {
    const on = (target, type, handler) =>
      target.addEventListener(type, (event) => this.data && handler(event), { passive: false, signal: this.listening.signal });
    on(this.scroller, "scroll", () => this.redraw());
    on(this.scroller, "keydown", (event) => this.key(event));
    on(this.canvas, "dblclick", (event) => this.zoom(0.25, this.timeAt(event.offsetX)));
    on(this.canvas, "pointerdown", (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.dragX = event.offsetX;
      this.point(event);
    });
    on(this.canvas, "pointermove", (event) => {
      if (!this.canvas.hasPointerCapture(event.pointerId)) return this.point(event);
      this.pan((this.dragX - event.offsetX) / this.plotWidth);
      this.dragX = event.offsetX;
    });
    on(this.canvas, "wheel", (event) => {
      const zooms = event.ctrlKey || event.metaKey;
      if (!zooms && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
      event.preventDefault();
      if (zooms) this.zoom(Math.exp(Math.max(-50, Math.min(50, event.deltaY)) / 100), this.timeAt(event.offsetX));
      else this.pan(event.deltaX / this.plotWidth);
    });
    on(matchMedia("(prefers-color-scheme: dark)"), "change", () => this.redraw());
    this.observers = [new ResizeObserver(() => this.data && this.show(this.start, this.end)), new MutationObserver(() => this.redraw())];
    this.observers[0].observe(this.scroller);
    this.observers[1].observe(document.documentElement, { attributes: true }); // a page's own theme switch
  }

  destroy() {
    this.listening.abort();
    this.observers.forEach((observer) => observer.disconnect());
    clearTimeout(this.settling);
    this.request++;
    this.root.remove();
  }

  get gutter() { return Math.min(150, this.canvas.clientWidth / 4); }
  get plotWidth() { return Math.max(1, this.canvas.clientWidth - this.gutter); }
  get span() { return this.end - this.start; }
  timeAt(x) { return this.start + ((x - this.gutter) / this.plotWidth) * this.span; }
  xOf(ns) { return this.gutter + ((ns - this.start) / this.span) * this.plotWidth; }

  async fetch(startNs, endNs) {
    const request = ++this.request;
    try {
      const data = await this.supply(startNs, endNs, Math.max(100, Math.round(this.plotWidth)));
      if (request === this.request && data !== this.data) this.take(data);
    } catch (error) {
      if (request === this.request) this.status.textContent = `Could not load the timeline: ${error.message}`;
    }
  }

  take(data) {
    const isFirst = !this.data;
    this.data = data;
    this.styles = data.names.map(styleOf);
    this.arrange();
    this.legend.replaceChildren();
    for (const { label, colour, idle } of new Map(this.styles.map((style) => [style.label, style])).values()) {
      const stripes = idle ? "repeating-linear-gradient(135deg,#fff8 0 1px,#0000 1px 4px)," : "";
      const item = add(this.legend, "span", { whiteSpace: "nowrap" });
      add(item, "span", { display: "inline-block", width: "10px", height: "10px", marginRight: "5px", background: stripes + colour });
      item.append(label);
    }
    if (isFirst) {
      this.status.textContent = data.lanes.length ? "Point at an event, or pick a lane with the arrow keys." : "The trace has no events.";
      if (data.hidden_lanes) this.help.append(` ${data.hidden_lanes} more lanes are not shown.`);
      [this.start, this.end] = [data.first_ns, data.last_ns];
      this.wanted?.();
    } else if (this.chosen?.byAnchor && this.anchorInView) this.chooseNearAnchor(this.chosen.row);
    this.redraw();
  }

  arrange() {
    this.rows = rowsOf(this.data.lanes, this.gap?.lifts ? this.gap : null);
    this.spacer.style.height = `${(this.rows.at(-1)?.y ?? AXIS) + ROW + 4}px`;
  }

  show(startNs, endNs) {
    if (!this.data) return void (this.wanted = () => this.show(startNs, endNs));
    const { first_ns: first, last_ns: last } = this.data;
    const span = Math.min(Math.max(endNs - startNs, MIN_SPAN_NS), last - first);
    this.start = Math.max(first, Math.min((startNs + endNs - span) / 2, last - span));
    this.end = this.start + span;
    this.redraw();
    clearTimeout(this.settling);
    this.settling = setTimeout(() => this.fetch(Math.floor(this.start), Math.ceil(this.end)), SETTLE_MS);
  }

  /** Zooms to one of a report's gaps, and chooses all of it: its lane has a piece for each cause. */
  showGap(gap) {
    if (!this.data) return void (this.wanted = () => this.showGap(gap));
    const start = Math.round(gap.start_ms * 1e6), length = Math.round(gap.duration_ms * 1e6);
    this.show(start - length, start + 2 * length);
    const cause = [causeName(gap.cause), gap.subject].filter(Boolean).join(": "), ender = gap.thread ? `, ended by ${gap.thread}` : "";
    const text = `A gap of ${duration(length)}, at ${instant(start, 1e3)}${ender}, mostly ${cause}`;
    this.anchor = this.gap = { ...gap, start, end: start + length, text };
    this.chosen = null;
    this.arrange();
    const row = this.gapRow, last = this.rows.findLast(({ lane }) => isLauncher(lane, gap));
    this.scroller.scrollIntoView({ block: "center" });
    this.scroller.focus({ preventScroll: true });
    if (row < 0) return;
    const top = this.rows[row].y - AXIS - HEADING;
    this.gap.lifts = last?.y + ROW - top > this.scroller.clientHeight;
    this.arrange();
    this.scroller.scrollTop = top;
    this.chooseNearAnchor(row);
  }

  get gapRow() { return this.rows.findIndex(({ lane }) => isOnGpu(lane, this.gap)); } // a GPU's first is the idle time

  unmarkGap() {
    const lane = this.rows[this.chosen?.row]?.lane;
    this.gap = null;
    this.arrange();
    if (lane) this.reveal((this.chosen.row = this.rows.findIndex((row) => row.lane === lane)));
    this.redraw();
  }

  showAll() { if (this.data) this.show(this.data.first_ns, this.data.last_ns); }
  pan(part) { this.show(this.start + this.span * part, this.end + this.span * part); }
  zoom(factor, at = this.start + this.span / 2) {
    if (this.data) this.show(at - (at - this.start) * factor, at + (this.end - at) * factor);
  }

  key(event) {
    const keys = {
      ArrowLeft: () => this.pan(-0.15), ArrowRight: () => this.pan(0.15), ArrowUp: () => this.pickLane(-1),
      ArrowDown: () => this.pickLane(1), "+": () => this.zoom(0.6), "=": () => this.zoom(0.6), "-": () => this.zoom(1 / 0.6),
      0: () => this.showAll(), n: () => this.step(1), p: () => this.step(-1), Enter: () => this.zoomToChosen(),
      Escape: () => this.unmarkGap(),
    };
    if (event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  }

  point(event) {
    const y = event.offsetY + this.scroller.scrollTop;
    const row = this.rows.findIndex((one) => y >= one.y && y < one.y + ROW);
    if (row < 0 || event.offsetX < this.gutter) return;
    const lane = this.rows[row].lane, ns = this.timeAt(event.offsetX), slack = (2 * this.span) / this.plotWidth;
    const at = firstAbove(lane.end_ns, ns);
    const near = [[at, 0], [at - 1, slack], [at, slack]].find(([i, by]) => lane.start_ns[i] - by <= ns && ns <= lane.end_ns[i] + by);
    if (near) this.choose(row, near[0]);
  }

  pickLane(by) {
    if (!this.rows.length) return;
    const row = Math.max(0, Math.min(this.rows.length - 1, this.chosen ? this.chosen.row + by : 0));
    const { lane } = this.rows[row], first = firstAbove(lane.end_ns, this.start);
    this.reveal(row);
    if (this.anchorInView) return this.chooseNearAnchor(row);
    if (!(lane.start_ns[first] < this.end)) return this.mark({ row, start: this.start, end: this.start }, "Nothing in view");
    this.describe(row, first);
    this.anchor = { ...this.chosen, isDefault: true };
  }

  get anchorInView() { return this.anchor?.end > this.start && this.anchor.start < this.end; }

  /** The anchor is the time that was last pointed at or stepped to. A change of lane keeps it, and so cannot drift. */
  chooseNearAnchor(row) {
    const { anchor, gap } = this, atGap = anchor === gap;
    if (atGap && row === this.gapRow) return this.mark({ row, start: gap.start, end: gap.end }, gap.text);
    const at = nearestEvent(this.rows[row].lane, anchor, this);
    if (at < 0) this.mark({ row, start: anchor.start, end: anchor.start }, `Nothing near ${instant(anchor.start, 1e3)}`);
    else this.describe(row, at);
    this.chosen.byAnchor = true;
  }

  reveal(row) {
    const { y } = this.rows[row], { scrollTop, clientHeight } = this.scroller;
    this.scroller.scrollTop = Math.max(y + ROW - clientHeight, Math.min(scrollTop, y - AXIS - HEADING));
  }

  step(by) {
    if (!this.chosen) return this.pickLane(0);
    const { row, start } = this.chosen, starts = this.rows[row].lane.start_ns;
    const at = by > 0 ? firstAbove(starts, start) : firstAbove(starts, start - 1) - 1;
    if (starts[at] === undefined) return this.pan(by / 2);
    this.choose(row, at);
    if (this.chosen.end < this.start || this.chosen.start > this.end) this.pan((starts[at] - this.start) / this.span - 0.5);
  }

  zoomToChosen() {
    const { start, end } = this.chosen ?? {};
    if (end > start) this.show(start - (end - start) / 2, end + (end - start) / 2);
  }

  choose(row, at) {
    this.describe(row, at);
    this.anchor = this.chosen;
  }

  describe(row, at) {
    const lane = this.rows[row].lane, count = lane.count[at], { name } = this.styles[lane.name[at]];
    const what = count > 1 ? `${count.toLocaleString("en")} events, the longest ${name}` : name;
    const level = `${name}: ${Math.round((100 * lane.busy_ns[at]) / (lane.end_ns[at] - lane.start_ns[at]))}%`;
    const text = `${this.styles[lane.name[at]].level ? level : `${what}: ${duration(lane.busy_ns[at])}`}, at ${instant(lane.start_ns[at], 1e3)}`;
    this.mark({ row, start: lane.start_ns[at], end: lane.end_ns[at] }, text);
  }

  mark(chosen, text) {
    const { group, label } = this.rows[chosen.row].lane;
    this.chosen = chosen;
    this.status.textContent = `${text} (${group}, ${label})`;
    this.redraw();
  }

  redraw() {
    if (!this.data || this.frame) return;
    this.frame = requestAnimationFrame(() => {
      this.frame = 0;
      this.painter.draw(this, getComputedStyle(this.element).color);
    });
  }
}
