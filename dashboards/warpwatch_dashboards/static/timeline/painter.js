// Draws a window of a trace on a canvas.

import { AXIS, BLUE, CAUSES, FONT, HEADING, ROW, duration, instant, strength } from "./look.js";
import { isLauncher } from "./rows.js";

export function firstAbove(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] > value) high = middle; else low = middle + 1;
  }
  return low;
}

function hatching(context) {
  const tile = Object.assign(document.createElement("canvas"), { width: 7, height: 7 });
  const pen = tile.getContext("2d");
  pen.strokeStyle = "rgba(255,255,255,.4)";
  pen.moveTo(0, 7);
  pen.lineTo(7, 0);
  pen.stroke();
  return context.createPattern(tile, "repeat");
}

export class Painter {
  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    this.hatch = hatching(this.pen);
  }

  /** `view` is the timeline: its window, its rows, and the event that is chosen. */
  draw(view, ink) {
    const { pen, canvas } = this, width = canvas.clientWidth, { clientHeight: height, scrollTop } = view.scroller;
    Object.assign(this, { view, ink });
    canvas.style.height = `${height}px`;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: FONT, textBaseline: "middle" });
    this.drawAxis(width, height);
    pen.beginPath();
    pen.rect(0, AXIS, width, height);
    pen.clip();
    if (view.gap) this.shadeGap(width, height);
    view.rows.forEach(({ lane, opens, y }, row) => {
      const top = y - scrollTop;
      if (top < -ROW || top > height + HEADING) return;
      if (opens) this.drawHeading(isLauncher(lane, view.gap) ? `${lane.group} · ends the gap` : lane.group, top - HEADING, width);
      if (!lane.depth) this.write(lane.label, 14, top, view.gutter - 20, this.ink);
      if (view.styles[lane.name[0]]?.level) this.drawLevels(lane, top, width);
      else this.drawLane(lane, top, width);
      if (view.chosen?.row === row) this.drawChosen(top);
    });
    if (view.gap) this.outlineGap(height);
  }

  shadeGap(width, height) {
    const { view } = this, left = Math.max(view.gutter, view.xOf(view.gap.start)), right = Math.min(width, view.xOf(view.gap.end));
    if (right > left) this.fill(CAUSES.cpu_stage, 0.13, left, AXIS, right - left, height);
  }

  outlineGap(height) {
    const { view } = this, edges = [view.gap.start, view.gap.end].filter((ns) => ns >= view.start && ns <= view.end);
    for (const ns of edges) this.fill(this.ink, 0.8, Math.round(view.xOf(ns)) - 1, AXIS, 1, height);
  }

  fill(colour, alpha, ...box) {
    Object.assign(this.pen, { fillStyle: colour, globalAlpha: alpha });
    this.pen.fillRect(...box);
    this.pen.globalAlpha = 1;
  }

  write(text, x, top, room, colour) {
    const fits = Math.floor((text.length * room) / this.pen.measureText(text).width);
    this.pen.fillStyle = colour;
    if (fits >= Math.min(4, text.length)) this.pen.fillText(fits >= text.length ? text : `${text.slice(0, fits - 2)}…`, x, top + ROW / 2, room);
  }

  drawAxis(width, height) {
    const { view } = this, least = (view.span * 120) / view.plotWidth, power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((times) => power * times >= least);
    for (let ns = Math.ceil(view.start / step) * step; ns <= view.end; ns += step) {
      const x = Math.round(view.xOf(ns)), text = instant(ns, step);
      this.fill(this.ink, 0.12, x, 4, 1, height);
      if (x + 6 + this.pen.measureText(text).width < width) this.write(text, x + 4, 2, 115, this.ink);
    }
    this.write(`${duration(view.span)} in view`, 6, 2, view.gutter - 10, this.ink);
  }

  drawHeading(group, top, width) {
    this.fill(this.ink, 0.07, 0, top + 4, width, ROW);
    this.pen.font = `600 ${FONT}`;
    this.write(group, 6, top + 4, width - 12, this.ink);
    this.pen.font = FONT;
  }

  // Events narrower than a pixel add up, and their column is as strong as it is busy.
  drawLane(lane, top, width) {
    const { view } = this, pixelNs = view.span / view.plotWidth;
    let column = null;
    const flush = () => column && this.fill(column.style.colour, strength(column.style, column.busy / pixelNs), column.x, top + 1, 1, ROW - 2);
    for (let at = firstAbove(lane.end_ns, view.start); lane.start_ns[at] < view.end; at++) {
      const left = Math.max(view.gutter, view.xOf(lane.start_ns[at])), right = Math.min(width, view.xOf(lane.end_ns[at]));
      if (right - left > 1) {
        this.drawEvent(lane, at, left, top, right - left);
        continue;
      }
      if (column?.x !== Math.floor(left)) {
        flush();
        column = { x: Math.floor(left), busy: 0, longest: -1 };
      }
      column.busy += lane.busy_ns[at];
      if (lane.busy_ns[at] > column.longest) Object.assign(column, { longest: lane.busy_ns[at], style: view.styles[lane.name[at]] });
    }
    flush();
  }

  // A counter is a bar for each sample, or for the mean of the samples that start in one pixel.
  drawLevels(lane, top, width) {
    const { view } = this, { colour } = view.styles[lane.name[0]];
    const pixel = (ns) => Math.floor(Math.min(width, Math.max(view.gutter, view.xOf(ns))));
    let busy = 0, length = 0;
    for (let at = firstAbove(lane.end_ns, view.start); lane.start_ns[at] < view.end; at++) {
      const left = pixel(lane.start_ns[at]), wide = Math.max(1, pixel(lane.end_ns[at]) - left);
      busy += lane.busy_ns[at];
      length += lane.end_ns[at] - lane.start_ns[at];
      if (pixel(lane.start_ns[at + 1]) === left) continue;
      this.fill(colour, 0.12, left, top + 1, wide, ROW - 2);
      this.fill(colour, 1, left, top + ROW - 1, wide, (-(ROW - 2) * busy) / length);
      busy = length = 0;
    }
  }

  drawEvent(lane, at, left, top, width) {
    const { colour, idle } = this.view.styles[lane.name[at]], count = lane.count[at];
    const box = [left, top + 1, width > 4 ? width - 0.7 : width, ROW - 2];
    this.fill(colour, strength({ idle }, lane.busy_ns[at] / (lane.end_ns[at] - lane.start_ns[at])), ...box);
    if (idle) this.fill(this.hatch, 1, ...box);
    const text = count > 1 ? `${count} events` : this.view.styles[lane.name[at]].name;
    if (width > 28) this.write(text, left + 4, top, width - 8, colour === BLUE ? "#fff" : "#000");
  }

  drawChosen(top) {
    const { view } = this, { start, end } = view.chosen, left = Math.max(view.gutter, view.xOf(start));
    this.fill(this.ink, 1, 4, top + 3, 3, ROW - 6);
    if (end <= start || end < view.start) return;
    Object.assign(this.pen, { strokeStyle: this.ink, lineWidth: 2 });
    this.pen.strokeRect(left, top + 1, Math.max(1, Math.min(view.xOf(end), this.canvas.clientWidth) - left), ROW - 2);
  }
}
