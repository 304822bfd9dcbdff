// Lines over time, with the peers' band, marks, and a legend that reads the values under the cursor.

import { h } from "../core/dom.js";
import { day, instant, quantity, timeTicks } from "../core/format.js";
import { colour, themed } from "../core/theme.js";
import { lineStyle, plot, swatch } from "./plot.js";
import { scrub } from "./scrub.js";

const MARGIN = { l: 42, r: 10, t: 6, b: 22 };

export const markClass = (kind) => (["incident", "capture", "throttling"].includes(kind) ? kind : "event");

/** The stretches in which `values` are known, as lists of steps. */
function stretches(values) {
  const found = [];
  values.forEach((value, step) => value != null && (values[step - 1] == null ? found.push([step]) : found.at(-1).push(step)));
  return found;
}

function lineTrace(x, y, line, dots) {
  const size = y.map((_, step) => (dots || (y[step - 1] == null && y[step + 1] == null) ? 5 : 0)); // a lone sample has no line
  const marked = size.some((each, step) => each && y[step] != null);
  return { x, y, line, mode: marked ? "lines+markers" : "lines", connectgaps: dots, cliponaxis: false, marker: { size, color: line.color, opacity: 1, line: { width: 0 } } };
}

function bandTrace(x, low, high) {
  const outline = stretches(low).flatMap((steps) =>
    [...steps.map((step) => [x[step], high[step]]), ...steps.reverse().map((step) => [x[step], low[step]]), [null, null]]);
  return { x: outline.map(([x]) => x), y: outline.map(([, y]) => y), mode: "none", fill: "toself", fillcolor: colour("band") };
}

function markShapes(axis, marks) {
  const percentAt = (ms) => Math.max(0, Math.min(100, ((ms - axis.start) / (axis.end - axis.start)) * 100));
  return marks.map(({ kind, start, end }) => {
    const [left, right] = [Date.parse(start), end ? Date.parse(end) : axis.end].map(percentAt);
    return h(`.mark.${markClass(kind)}`, { style: { left: `${left}%`, width: `${right - left}%` } });
  });
}

/** `lines` are {name, values, style?, href?}; `band` is {low, median, high}; `dots` joins sparse points, one a day. */
export function timeChart({ title, unit, axis, lines, band, marks = [], expected, height = 150, dots = false, zooms }) {
  const x = Array.from({ length: axis.steps }, (_, step) => axis.start + (step + 0.5) * axis.step);
  const peers = band && { name: "Peers", values: band.median, style: { color: themed("muted"), width: 1, dash: "dot" } };
  const shown = [...lines.map((line, at) => ({ style: lineStyle(at), ...line })), ...(peers ? [peers] : [])];
  const inGib = unit === "MiB" && shown.some(({ values }) => values.some((value) => value >= 2048));
  const scaled = (values) => (inGib ? values.map((value) => value && value / 1024) : values);

  const highest = Math.max(0, ...shown.map(({ values }) => Math.max(...scaled(values))));
  const figure = (width) => {
    const ticks = timeTicks(axis.start, axis.end, width - MARGIN.l - MARGIN.r);
    const level = expected != null && { x: [axis.start, axis.end], y: scaled([expected, expected]), mode: "lines", line: { color: colour("muted"), width: 1, dash: "dash" } };
    const traces = shown.map(({ values, style }) => lineTrace(x, scaled(values), style, dots)).reverse();
    return {
      data: [band && bandTrace(x, scaled(band.low), scaled(band.high)), level, ...traces].filter(Boolean),
      layout: {
        margin: MARGIN,
        xaxis: { type: "linear", range: [axis.start, axis.end], tickvals: ticks.map(([ms]) => ms), ticktext: ticks.map(([, text]) => text), showgrid: false },
        yaxis: { type: "linear", ...(unit === "%" ? { range: [-2, 104], dtick: height > 200 ? 25 : 50 } : { rangemode: "tozero", nticks: 5, autorangeoptions: { include: 1.08 * highest } }) },
      },
    };
  };

  const time = h("span.at"), readings = shown.map(() => h("b"));
  const read = (step) => {
    time.textContent = step === null ? "" : (dots ? day : instant)(axis.start + step * axis.step);
    // At rest it shows the latest value. The last step may still be filling, so the one before will do.
    shown.forEach(({ values }, at) => (readings[at].textContent = quantity(step === null ? values.slice(dots ? 0 : -3).findLast((value) => value != null) : values[step], unit)));
  };
  read(null);
  const inset = { inset: `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px` };
  return h("figure.chart",
    h("figcaption", h("h3", title, unit && h("small", ` ${inGib ? "GiB" : unit}`)), time),
    h(".frame", plot(height, figure), h(".over", { style: inset }, markShapes(axis, marks), scrub(axis, title, { read, zooms }))),
    h(".legend", shown.map(({ name, style, href }, at) => h(href ? "a" : "span", { href, title: name }, swatch(style), h("span.name", name), readings[at])),
      expected != null && h("span", swatch({ color: themed("muted"), dash: "dash" }), "Expected", h("b", quantity(expected, unit)))));
}
