// A result's series over time. Times are in the column's zone, as in the table, and never in the browser's.

import { lineStyle, plot, swatch } from "../components/plot.js";
import { scrub } from "../components/scrub.js";
import { note } from "../components/widgets.js";
import { h } from "../core/dom.js";
import { count, number, UNKNOWN } from "../core/format.js";
import { offsetMs, UTC } from "./columns.js";
import { figure } from "./figure.js";
import { grouped, highest, keyOf, lowest, nameOf, thinned, usualSpacing } from "./series.js";

/**
 * @import {Column, Row} from "./columns.js"
 * @import {Point} from "./series.js"
 * @typedef {{ms: number, row: Row}} Timed
 * @typedef {{name: string, measure: Column, points: Point[], spacingMs: number}} Line
 * @typedef {{start: number, end: number, step: number, steps: number}} Axis
 */

const MAX_LINES = 8; // as many as there are colours
const MAX_STEPS = 400; // the pointer can still reach each
const HEIGHT_PX = 240;
const MARGIN = { l: 52, r: 16, t: 6, b: 36 };
const TICK_PX = 70;
const DAY_MS = 86_400_000;
const TICK_FORMATS = [
  { dtickrange: [null, 999], value: "%H:%M:%S.%L\n%-d %b" },
  { dtickrange: [1000, 59_999], value: "%H:%M:%S\n%-d %b" },
  { dtickrange: [60_000, DAY_MS - 1], value: "%H:%M\n%-d %b" },
  { dtickrange: [DAY_MS, null], value: "%-d %b\n%Y" },
];

/** @param {Timed[]} timed */
const sharesTimes = (timed) => timed.some(({ ms }, at) => ms === timed[at - 1]?.ms);

/**
 * One line, or the highest and the lowest values where rows share a time.
 * @param {Timed[]} timed
 * @param {string} name
 * @param {Column} measure
 * @returns {Line[]}
 */
function linesOf(timed, name, measure) {
  const points = timed
    .map(({ ms, row }) => ({ ms, row, value: measure.value(row) }))
    .filter(({ value }) => Number.isFinite(value));
  const line = { name, measure, points, spacingMs: usualSpacing(timed) };
  if (!sharesTimes(points)) return points.length ? [line] : [];
  const moments = [...grouped(points, ({ ms }) => ms).values()];
  return [
    { ...line, name: `${name}, highest`, points: moments.map(highest) },
    { ...line, name: `${name}, lowest`, points: moments.map(lowest) },
  ];
}

/**
 * At most `room` lines: in turn, those that reach the highest and the lowest values.
 * @param {Line[]} all
 * @param {number} room
 */
function mostExtreme(all, room) {
  const reach = all.map((line) => ({
    line,
    low: lowest(line.points).value,
    high: highest(line.points).value,
  }));
  const high = reach.toSorted((a, b) => b.high - a.high);
  const low = reach.toSorted((a, b) => a.low - b.low);
  const kept = [...new Set(high.flatMap(({ line }, at) => [line, low[at].line]))].slice(0, room);
  return all.filter((line) => kept.includes(line));
}

/**
 * @param {Timed[]} timed
 * @returns {Axis}
 */
function axisOf(timed) {
  const span = timed[timed.length - 1].ms - timed[0].ms;
  const step = Math.max(usualSpacing(timed), span / MAX_STEPS);
  const start = timed[0].ms - step / 2;
  const steps = Math.round(span / step) + 1;
  return { start, step, steps, end: start + step * steps };
}

/**
 * @param {Point[] | undefined} points
 * @param {Column} measure
 */
function reading(points, measure) {
  if (!points) return UNKNOWN;
  const ends = [lowest(points), highest(points)].map(({ row }) => figure(measure.text(row)));
  return [...new Set(ends)].join(" to ");
}

/**
 * @param {Line[]} shown
 * @param {Timed[]} timed
 * @param {Column} time
 */
function chart(shown, timed, time) {
  const axis = axisOf(timed);
  const stepOf = (/** @type {Timed} */ { ms }) => Math.floor((ms - axis.start) / axis.step);
  const rowsByStep = grouped(timed, stepOf);
  const pointsByStep = shown.map(({ points }) => grouped(points, stepOf));
  const offset = time.offset?.(axis.end) ?? UTC;
  // Plotly would read a number in the browser's zone, but it takes text as it is.
  const clock = (/** @type {number} */ ms) => new Date(ms + offsetMs(offset)).toISOString().slice(0, -1);

  const data = shown.map(({ spacingMs }, at) => {
    const points = thinned([...pointsByStep[at].values()], spacingMs, axis.step);
    const size = points.map((point, n) => (point && !points[n - 1] && !points[n + 1] ? 5 : 0));
    return {
      x: points.map((point) => point && clock(point.ms)),
      y: points.map((point) => point?.value ?? null),
      mode: size.some(Boolean) ? "lines+markers" : "lines",
      line: { ...lineStyle(at), simplify: false },
      marker: { size, color: lineStyle(at).color, opacity: 1, line: { width: 0 } },
      cliponaxis: false,
    };
  });
  const top = Math.max(0, ...shown.map(({ points }) => highest(points).value));
  /** @param {number} width */
  const layout = (width) => {
    const nticks = Math.max(2, Math.floor((width - MARGIN.l) / TICK_PX));
    const hasFewDays = time.kind === "date" && axis.end - axis.start < nticks * DAY_MS;
    const ticks = hasFewDays ? { dtick: DAY_MS } : { nticks };
    const range = [axis.start, axis.end].map(clock);
    return {
      margin: MARGIN,
      xaxis: { type: "date", range, ...ticks, tickformatstops: TICK_FORMATS, tickangle: 0, showgrid: false },
      yaxis: { type: "linear", rangemode: "tozero", nticks: 6, autorangeoptions: { include: 1.05 * top } },
    };
  };

  const when = h("span.at");
  const readings = shown.map(() => h("b"));
  const zone = time.kind === "time" ? `Times in UTC${offset === UTC ? "" : offset}` : "";
  /** @param {number | null} step */
  const read = (step) => {
    const [first, ...later] = (step !== null && rowsByStep.get(step)) || [];
    const from = later.some(({ ms }) => ms > first.ms) ? "from " : "";
    when.textContent = first ? from + time.text(first.row) : zone;
    shown.forEach(({ points, measure }, at) => {
      readings[at].textContent = reading(step === null ? points : pointsByStep[at].get(step), measure);
    });
  };
  read(null);

  const title = [...new Set(shown.map(({ measure }) => measure.name))].join(", ");
  const inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
  return h(
    "figure.chart.result",
    h("figcaption", h("h3", title), when),
    h(
      ".frame",
      plot(HEIGHT_PX, (/** @type {number} */ width) => ({ data, layout: layout(width) })),
      h(".over", { style: { inset } }, scrub(axis, title, { read, pick: null, zooms: false })),
    ),
    h(
      ".legend",
      shown.map(({ name }, at) => h("span", swatch(lineStyle(at)), h("span.name", name), readings[at])),
    ),
  );
}

/**
 * @param {Row[]} rows
 * @param {Column} time
 * @param {Column[]} names
 * @param {Column[]} measures no more than there are colours
 */
export function lines(rows, time, names, measures) {
  const timed = rows
    .map((row) => ({ ms: time.value(row), row }))
    .filter(({ ms }) => Number.isFinite(ms))
    .sort((a, b) => a.ms - b.ms);
  const key = keyOf(names);
  const series = [...grouped(timed, ({ row }) => key(row)).values()];
  const byMeasure = measures.map((measure) =>
    series.flatMap((own) => {
      const name = [nameOf(names, own[0].row), (measures.length > 1 || !names.length) && measure.name];
      return linesOf(own, name.filter(Boolean).join(" · ") || UNKNOWN, measure);
    }),
  );
  const all = byMeasure.flat();
  const room = all.length > MAX_LINES ? Math.floor(MAX_LINES / measures.length) : MAX_LINES;
  const shown = byMeasure.flatMap((some) => mostExtreme(some, room));

  const untimed = rows.length - timed.length;
  const blank = measures.reduce(
    (n, { value }) => n + timed.filter(({ row }) => !Number.isFinite(value(row))).length,
    0,
  );
  const notes = [
    all.length > shown.length &&
      `The chart shows ${shown.length} of ${number(all.length)} lines: those with the highest and the lowest values.`,
    series.some(sharesTimes) &&
      "Several rows have the same time. To draw each as a line, select what tells them apart, such as host and gpu.",
    untimed > 0 && `Not drawn: ${count(untimed, "row")} with no ${time.name}.`,
    blank > 0 && `Not drawn: ${count(blank, "value")} of null, nan or inf.`,
  ];
  return [shown.length > 0 && chart(shown, timed, time), notes.filter(Boolean).map((text) => note(text))];
}
