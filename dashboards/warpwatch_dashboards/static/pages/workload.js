// One workload: its replicas side by side, and its kernels and stages over the weeks.

import { captureButton } from "../components/capture-button.js";
import { captureList } from "../components/capture-list.js";
import { noSamples, pendingBanner, withCoverage } from "../components/coverage.js";
import { choice } from "../components/filters.js";
import { heatMap } from "../components/heat-map.js";
import { openIncidents } from "../components/incident-list.js";
import { MEAN_COLUMNS } from "../components/mean-columns.js";
import { rangePicker } from "../components/range-picker.js";
import { stepChart } from "../components/step-chart.js";
import { table, text } from "../components/table.js";
import { timeChart } from "../components/time-chart.js";
import { card, empty, heading, hostLink, link, note, tabs } from "../components/widgets.js";
import { h } from "../core/dom.js";
import { MAIN_METRICS, metricTitle } from "../core/names.js";
import { here, to } from "../core/route.js";

const DAY_MS = 864e5, WEEKS = [1, 4, 12, 52], LINES = 8;

function trend(points, title, days) {
  if (!points.length) return empty(`No ${title.toLowerCase()} recorded`, "They come from this workload's captures with the probe or nsys. ", link(["schedules"], "A schedule"), " can take one each day.");
  const end = (Math.floor(Date.now() / DAY_MS) + 1) * DAY_MS, axis = { start: end - (days + 1) * DAY_MS, end, step: DAY_MS, steps: days + 1 };
  const severalModels = new Set(points.map(({ model }) => model)).size > 1, lines = new Map();
  for (const { name: own, model, day, median_ms: ms, slowest_capture: capture } of points) {
    const name = severalModels ? `${own} (${model})` : own;
    if (!lines.has(name)) lines.set(name, { name, values: Array(axis.steps).fill(null) });
    lines.get(name).values[(Date.parse(day) - axis.start) / DAY_MS] = ms;
    lines.get(name).href = to(["captures", capture]);
  }
  return timeChart({ title: "Median time of one", unit: "ms", axis, lines: [...lines.values()].slice(0, LINES), height: 190, dots: true, zooms: false });
}

export default function workload(page, name) {
  page.title = name;
  const weeks = WEEKS.find((each) => each === Number(page.params.weeks)) ?? 4, subject = () => ({ ...page.period, workload: name });
  const trendCard = (kind, title) => card([title, tabs(`${title} over`, WEEKS.map((each) => [`${each}w`, here({ weeks: each }), each === weeks]))],
    page.live(() => page.get(`/capture-trends/${kind}`, { workload: name, days: 7 * weeks, top: LINES }), (points) => trend(points, title, 7 * weeks), 60));
  const loadMap = () => page.get("/views/heat-map", { ...subject(), by: "model", metric: page.params.metric });
  const columns = [text("Replica", ({ host, gpu }) => `${host} ${gpu}`, (_, { host, gpu }) => hostLink(host, gpu)), text("Model", "model"), ...MEAN_COLUMNS];
  return [
    heading(name, null, rangePicker(), captureButton(() => ({ workload: name }))),
    pendingBanner(page, { workload: name }), openIncidents(page, { workload: name }),
    card(["Replicas", choice("metric", "Metric", MAIN_METRICS.map((metric) => [metric, metricTitle(metric)]), "util_pct")],
      page.live(() => withCoverage(page, { workload: name }, loadMap, (map) => !map.gpus),
        ([map, coverage]) => (map.gpus ? heatMap(map, { by: "model" }) : noSamples(coverage, "It has no samples in this range"))),
      page.live(() => page.get("/views/replicas", subject()),
        (rows) => rows.length > 0 && [table("replicas", columns, rows, { limit: 8 }), note("Means over the range, the least used first.")], 30)),
    card("Step time", page.live(() => page.get("/capture-trends/steps", subject()), stepChart, 60)),
    h(".columns", trendCard("kernels", "Kernels"), trendCard("stages", "Stages")),
    card(["Captures", link(["captures"], "All of this workload's", { workload: name })], page.live(() => page.get("/captures", { workload: name, limit: 8 }), (captures) => captureList(captures))),
  ];
}
