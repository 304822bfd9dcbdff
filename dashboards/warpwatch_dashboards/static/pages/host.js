// One host, or one of its GPUs: linked charts against its peers, what runs on it, and what happened.

import { labelsOf, stateOf } from "../components/agent-list.js";
import { captureButton } from "../components/capture-button.js";
import { captureList } from "../components/capture-list.js";
import { noSamples, pendingBanner, withCoverage } from "../components/coverage.js";
import { openIncidents } from "../components/incident-list.js";
import { lineStyle } from "../components/plot.js";
import { rangePicker } from "../components/range-picker.js";
import { axisOf } from "../components/scrub.js";
import { numeric, prose, table, text } from "../components/table.js";
import { markClass, timeChart } from "../components/time-chart.js";
import { badge, card, empty, heading, link, meter, note, sentence, tabs, when, workloadLink } from "../components/widgets.js";
import { path } from "../core/api.js";
import { fill, h, refill } from "../core/dom.js";
import { UNKNOWN, count, dayAndMinute, duration, percent, quantity } from "../core/format.js";
import { MAIN_METRICS, METRICS, nameOf } from "../core/names.js";
import { here } from "../core/route.js";

const JETSON_METRICS = ["board_power_w", "emc_util_pct", "dla_util_pct", "vic_util_pct", "enc_util_pct", "dec_util_pct"];

const metric = (name, show = (value) => quantity(value, METRICS[name][1])) => numeric(METRICS[name][0], (row) => row.metrics[name], (value) => show(value));
const markKey = (kind, name = nameOf(kind)) => h("span.key", h(`span.mark.${markClass(kind)}`), name);

function gpuTable(gpus) {
  return table("gpus", [
    text("GPU", "gpu", (gpu, { mig }) => h("a", { href: here({ gpu }) }, `GPU ${gpu}`, mig && ` · MIG ${mig}`)),
    text("Model", ({ model, power_mode: mode }) => (mode ? `${model}, ${mode}` : model)), text("Workload", "workload", workloadLink),
    ...MAIN_METRICS.map((name) => metric(name, METRICS[name][1] === "%" ? meter : undefined)), text("Sampled", "time", when),
  ], gpus, { csv: false });
}

function noProcesses({ last_seen: seen, replaying, online }, gpus) {
  if (!seen || replaying) return empty("Processes are not known", "This host's samples come from a file, which lists none.");
  if (!online) return empty("Processes are not known", "This host's agent is not connected.");
  if (gpus.some(({ metrics }) => metrics.util_pct > 0)) return empty("No process is visible", "A GPU is at work, but the agent sees no process on it. Run ", h("code", "warpwatch doctor"), " on the host.");
  return empty("No process is using a GPU");
}

function processTable(processes) {
  const place = ({ pod, namespace, container, job, unit }) => (pod ? [namespace, pod].filter(Boolean).join("/") : job ?? container ?? unit);
  return table("processes", [
    text("Process", "name"), numeric("PID", "pid"), numeric("GPU", "gpu"), text("Workload", "workload", workloadLink), text("User", "user"),
    text("Runs in", place), text("Image", "image"), metric("mem_used_mib"), metric("util_pct", percent),
  ], processes, { limit: 10 });
}

function markTable(marks) {
  const length = ({ start, end }) => ((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000;
  return table("marks", [
    text("Time", "start", dayAndMinute), text("Kind", "kind", (kind) => markKey(kind)), numeric("GPU", "gpu"),
    numeric("Length", length, (seconds) => (seconds > 0 ? duration(seconds) : UNKNOWN)),
    prose("What happened", "text", (words, { kind, id }) => (id ? link([`${kind}s`, id], sentence(words)) : words)),
  ], marks, { limit: 8 });
}

function chartsOf(data, marks, showsAll, coverage) {
  const axis = axisOf(data), { peers } = data;
  const rails = Object.entries(data.rails_w).map(([name, values]) => ({ name, values }));
  const isJetson = rails.length > 0 || data.gpus.some(({ metrics }) => metrics.board_power_w || metrics.emc_util_pct);
  const all = Object.entries(METRICS).map(([name, [title, unit]]) => ({
    title, unit, isMain: MAIN_METRICS.includes(name) || (isJetson && JETSON_METRICS.includes(name)),
    lines: data.host[name] ? [{ name: "Host", values: data.host[name] }] :
      data.gpus.filter(({ metrics }) => metrics[name]).map(({ gpu, metrics }) => ({ name: `GPU ${gpu}`, values: metrics[name], style: lineStyle(gpu), href: here({ gpu }) })),
    band: peers?.median[name] && { low: peers.low[name], median: peers.median[name], high: peers.high[name] },
  })).concat({ title: "Supply rails", unit: "W", isMain: true, lines: rails }).filter(({ lines }) => lines.length);
  const more = h("a", { href: here({ all: showsAll ? null : 1 }) }, showsAll ? "Show fewer charts" : "Show all charts");
  if (!all.length) return card("Over time", coverage ? noSamples(coverage, "No GPU samples in this range") : empty("These metrics were not reported in this range"), more);
  const keys = [...new Set(marks.map(({ kind }) => markClass(kind)))].map((kind) => markKey(kind));
  const band = peers && h("span", h("span.patch.band"), `Middle 80% of ${count(peers.gpus, "peer")}: the same model and workload`);
  return card(["Over time", h(".legend", band, keys, h("span", `${duration(data.step_s)} a point · drag to zoom`))],
    h(".charts", all.filter(({ isMain }) => isMain || showsAll).map((chart) => timeChart({ ...chart, axis, marks }))), more);
}

export default function host(page, name) {
  const gpu = /^\d+$/.test(page.params.gpu) ? Number(page.params.gpu) : null, isShown = (each) => gpu === null || each.gpu === gpu;
  page.title = gpu === null ? name : `${name} · GPU ${gpu}`;
  const about = h(".actions"), processes = h("div");
  let uuid = null;

  const now = page.live(() => page.get(path`/hosts/${name}`), (status) => {
    uuid = status.gpus.find((each) => each.gpu === gpu)?.uuid;
    fill(about, badge(...stateOf(status)), !status.online && status.last_seen && h("span", "Last seen ", when(status.last_seen)),
      labelsOf(status).map((label) => h("span.chip", label)), Object.entries(status.facts).sort().map((fact) => fact.join(" ")).join(" · "));
    const running = status.processes.filter(isShown).sort((a, b) => a.gpu - b.gpu || a.pid - b.pid);
    refill(processes, running.length ? [!status.online && note("As last reported."), processTable(running)] : noProcesses(status, status.gpus.filter(isShown)));
    const choices = [["All GPUs", here({ gpu: null }), gpu === null], ...status.gpus.map((each) => [String(each.gpu), here({ gpu: each.gpu }), each.gpu === gpu])];
    const gpus = [...status.gpus, ...status.mig_instances].filter(isShown);
    return [
      status.problems.map((problem) => h(".problem", problem)),
      card([status.online ? "Now" : "Last known", (status.gpus.length > 1 || !gpus.length) && tabs("GPU", choices)], gpus.length ? gpuTable(gpus) : empty("No GPU has reported")),
    ];
  });

  const happened = h("div");
  const view = (route, more) => page.get(route, { ...page.period, host: name, gpu, ...more });
  const wanted = page.params.all ? {} : { metric: [...MAIN_METRICS, ...JETSON_METRICS] };
  const loadCharts = () => withCoverage(page, { host: name }, () => view("/views/host-charts", wanted), (data) => !data.gpus.length);
  const charts = page.live(() => Promise.all([loadCharts(), view("/views/marks")]), ([[data, coverage], marks]) => {
    refill(happened, marks.length ? markTable(marks) : empty("No incident, throttling, Xid or capture was recorded in this range"));
    return chartsOf(data, marks, Boolean(page.params.all), coverage);
  });

  return [
    heading(page.title, about, rangePicker(), captureButton(() => ({ host: name, gpu: uuid }))),
    pendingBanner(page, { host: name }), openIncidents(page, { host: name }),
    now, charts, card("Processes", processes), card("What happened", happened),
    card(["Captures", link(["captures"], "All of this host's", { host: name })], page.live(() => page.get("/captures", { host: name, limit: 8 }), (captures) => captureList(captures))),
  ];
}
