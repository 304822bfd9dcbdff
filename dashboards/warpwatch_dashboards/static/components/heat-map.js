// GPUs over time on a canvas, under the fleet's mean utilisation and SM activity. It needs no chart library.

import { fill, h, penFor, whenSized } from "../core/dom.js";
import { count, duration, instant, number, percent, quantity, timeTicks } from "../core/format.js";
import { metricTitle } from "../core/names.js";
import { go, to } from "../core/route.js";
import { colour, painted, resolved, themed } from "../core/theme.js";
import { lineStyle, swatch } from "./plot.js";
import { axisOf, scrub } from "./scrub.js";
import { note } from "./widgets.js";

const ROW_PX = 15, HEADING_PX = 28, ACTIVITY_PX = 84, NAME_END_CHARS = 4, LONG_NAME_CHARS = 20;

const rowName = ({ host, gpu, gpus }) => (host === null ? count(gpus, "GPU") : `${host} · ${gpu}`);
const rowLabel = (row) => (row.host === null ? rowName(row) : [h("span.start", row.host.slice(0, -NAME_END_CHARS)), h("span", rowName(row).slice(Math.max(0, row.host.length - NAME_END_CHARS)))]);
const rowAddress = ({ host, gpu }) => (host === null ? null : to(["hosts", host], { gpu }));

/** Orange to blue, which the colour-blind can tell apart. Orange is the end to look at: idle, or hot. */
function colourScale({ metric, unit, groups }) {
  const values = groups.flatMap(({ rows }) => rows.flatMap((row) => row.values)).filter((value) => value !== null);
  const low = metric === "temp_c" && values.length ? Math.floor(Math.min(...values)) : 0;
  const high = unit === "%" ? 100 : Math.ceil(Math.max(low + 1, ...values));
  const stops = [0, 1, 2, 3, 4].map((at) => themed(`heat-${metric === "temp_c" ? 4 - at : at}`));
  const channels = stops.map(resolved).map((hex) => hex.match(/\w\w/g).map((pair) => parseInt(pair, 16)));
  const of = (value) => {
    const place = Math.max(0, Math.min(3.999, (4 * (value - low)) / (high - low))), at = Math.floor(place);
    return `rgb(${channels[at].map((from, channel) => Math.round(from + (channels[at + 1][channel] - from) * (place - at)))})`;
  };
  return { low, high, stops, of };
}

function drawRows(canvas, width, rows, height, scale) {
  const pen = penFor(canvas, width, height), snap = (px) => Math.round(px * devicePixelRatio) / devicePixelRatio;
  const tile = h("canvas", { width: 6, height: 6 }), hatch = tile.getContext("2d");
  hatch.strokeStyle = colour("line");
  hatch.stroke(new Path2D("M0 6L6 0"));
  const gap = pen.createPattern(tile, "repeat");
  for (const { values, top } of rows) {
    values.forEach((value, step) => {
      const [left, right] = [step, step + 1].map((edge) => snap((edge * width) / values.length));
      pen.fillStyle = value === null ? gap : scale.of(value);
      pen.fillRect(left, top, right - left, ROW_PX - 1);
    });
  }
}

function drawActivity(canvas, width, lines) {
  const pen = penFor(canvas, width, ACTIVITY_PX), yOf = (pct) => 2 + (ACTIVITY_PX - 4) * (1 - pct / 100);
  pen.fillStyle = colour("grid");
  [0, 50, 100].forEach((pct) => pen.fillRect(0, Math.round(yOf(pct)), width, 1));
  for (const { values, style } of lines) {
    Object.assign(pen, { strokeStyle: resolved(style.color), lineWidth: 1.75, lineJoin: "round", lineCap: "round" });
    pen.setLineDash(style.dash === "solid" ? [] : [5, 4]);
    pen.beginPath();
    values.forEach((value, step) => {
      if (value === null) return;
      const point = [((step + 0.5) * width) / values.length, yOf(value)];
      if (values[step - 1] == null) pen.moveTo(point[0] - 1, point[1]);
      pen.lineTo(...point);
    });
    pen.stroke();
  }
}

function timeAxis({ start, end }) {
  const node = h(".ticks", { "aria-hidden": "true" });
  return whenSized(node, (width) => fill(node, timeTicks(start, end, width).map(([ms, text]) => [(ms - start) / (end - start), text])
    .filter(([part]) => (1 - part) * width > 16).map(([part, text]) => h("span", { style: { left: `${part * 100}%` } }, text))));
}

function activity(map, axis) {
  const some = map.sm_gpus < map.gpus ? ` (${number(map.sm_gpus)} of ${count(map.gpus, "GPU")})` : "";
  const lines = [
    { name: "Utilisation", values: map.util_pct, style: lineStyle(0) },
    { name: `SM activity${some}`, values: map.sm_active_pct, style: { ...lineStyle(1), dash: "dash" } },
  ].slice(0, map.sm_gpus ? 2 : 1);
  const canvas = h("canvas", { style: { height: `${ACTIVITY_PX}px` } }), readings = lines.map(() => h("b")), time = h("span.at");
  const read = (step) => {
    time.textContent = step === null ? "" : instant(axis.start + step * axis.step);
    lines.forEach(({ values }, at) => (readings[at].textContent = percent(step === null ? values.at(-1) ?? values.at(-2) : values[step])));
  };
  read(null);
  return [
    h(".legend.indented", lines.map(({ name, style }, at) => h("span", swatch(style), name, readings[at])), time),
    h(".lanes", h(".scale", h("span", "100%"), h("span", "50%"), h("span", "0%")),
      h(".frame", painted(canvas, (width) => drawActivity(canvas, width, lines)), scrub(axis, "Mean utilisation and SM activity", { read }))),
  ];
}

function groupHeading(group, unit, { by, address }) {
  const name = group.groups > 1 ? `${number(group.groups)} more groups` : group.name ?? `No ${by}`, href = group.name && address?.(group.name);
  return h(".group", { style: { height: `${HEADING_PX}px` } },
    h(href ? "a" : "span", { href, title: name }, name), h("small", `${count(group.gpus, "GPU")} · mean ${quantity(group.mean, unit)}`));
}

/** `grouping` is {by, address(name)}: what the groups are, and where a group's heading leads. */
export function heatMap(map, grouping) {
  const axis = axisOf(map), scale = colourScale(map), rows = [], labels = [];
  let height = 0;
  for (const group of map.groups) {
    labels.push(groupHeading(group, map.unit, grouping));
    height += HEADING_PX;
    for (const row of group.rows) {
      const href = rowAddress(row), name = rowName(row);
      labels.push(h(href ? "a.row" : "span.row", { href, title: name, style: { height: `${ROW_PX}px` } }, rowLabel(row)));
      rows.push({ ...row, top: height, href: href ?? (group.name && grouping.address?.(group.name)) });
      height += ROW_PX;
    }
  }
  const canvas = h("canvas.cells", { style: { height: `${height}px` } }), tip = h(".tip", { hidden: true });
  const rowAt = ({ offsetY }) => rows.find(({ top }) => offsetY >= top && offsetY < top + ROW_PX);
  let step = null;
  const layer = scrub(axis, `${metricTitle(map.metric)} of each GPU`, {
    read: (at) => (step = at) === null && (tip.hidden = true),
    pick: (event) => rowAt(event)?.href && go(rowAt(event).href),
  });
  layer.addEventListener("pointermove", (event) => {
    const row = rowAt(event), flipped = event.offsetX > layer.clientWidth / 2;
    tip.hidden = !row || step === null;
    if (tip.hidden) return;
    fill(tip, h("b", row.values[step] === null ? "No data" : quantity(row.values[step], map.unit)), ` ${rowName(row)}`, h("small", instant(axis.start + step * axis.step)));
    Object.assign(tip.style, { top: `${row.top + ROW_PX + 6}px`, left: `${event.offsetX}px`, translate: flipped ? "calc(-100% - 10px)" : "10px" });
  });
  const banded = rows.some(({ gpus }) => gpus > 1);
  return h(rows.some((row) => rowName(row).length > LONG_NAME_CHARS) ? ".heat.long-names" : ".heat", activity(map, axis), timeAxis(axis),
    h(".lanes", h(".labels", labels), h(".frame", painted(canvas, (width) => drawRows(canvas, width, rows, height, colourScale(map))), layer, tip)),
    h(".legend.indented",
      h("span", metricTitle(map.metric), h("b", quantity(scale.low, map.unit)), h("span.ramp", { style: { background: `linear-gradient(90deg, ${scale.stops})` } }), h("b", quantity(scale.high, map.unit))),
      h("span", h("span.hatched"), "No data"), h("span.at", `${duration(map.step_s)} a column · drag to zoom`)),
    banded && note("In a large group, the GPUs least like the rest have rows of their own. The others are sorted by their mean, and averaged in bands."));
}
