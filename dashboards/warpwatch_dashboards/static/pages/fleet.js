// The fleet: what needs attention, every GPU over time, and what is wasted.

import { noSamples, pendingBanner, withCoverage } from "../components/coverage.js";
import { choice, fleetFilters } from "../components/filters.js";
import { heatMap } from "../components/heat-map.js";
import { incidentList, needsAttention } from "../components/incident-list.js";
import { rangePicker } from "../components/range-picker.js";
import { WASTE_GROUPINGS, money, wasteCard, wastePeriod } from "../components/waste.js";
import { card, heading, link, tile } from "../components/widgets.js";
import { fill, h } from "../core/dom.js";
import { UNKNOWN, count, number, percent, share } from "../core/format.js";
import { MAIN_METRICS, metricTitle } from "../core/names.js";
import { here, to } from "../core/route.js";

const INCIDENTS_SHOWN = 5, CRITICAL_SHOWN = 12, MAX_INCIDENTS = 200;

const isFiltered = ({ workload, model, label }) => Boolean(workload || model || label.length);

function attention(incidents, filters) {
  const waiting = incidents.filter(needsAttention), handled = incidents.length - waiting.length;
  const all = link(["incidents"], "All incidents", filters), among = isFiltered(filters) ? " under these filters" : "";
  if (!waiting.length) return h(".calm", h("strong", `No incident needs attention${among}.`), handled > 0 && `${count(handled, "open incident")} acknowledged or silenced.`, all);
  const shown = waiting.filter(({ severity }, at) => at < (severity === "critical" ? CRITICAL_SHOWN : INCIDENTS_SHOWN));
  const more = waiting.length > shown.length && h("span", `The ${shown.length} most severe of ${waiting.length}${waiting.length === MAX_INCIDENTS ? " or more" : ""}`);
  return card([`Needs attention${among}`, more, all], incidentList(shown));
}

/** A group's heading narrows the map to that group, and splits it by host. */
function grouping({ by = "workload", label }) {
  const name = by.replace(/^label:/, "");
  if (by === "host") return { by, address: (host) => to(["hosts", host]) };
  return { by: name, address: (value) => here({ by: "host", ...(name === by ? { [by]: value } : { label: [...label, `${name}=${value}`] }) }) };
}

function nothing(coverage, filters) {
  if (isFiltered(filters)) return noSamples(coverage, "No GPU matches these filters in this range", link([], "Clear the filters"));
  return noSamples(coverage, coverage.nearest_until ? "No samples in this range" : "No samples yet", link(["settings"], "Add a host"), ", or load history from a file with ", h("code", "warpwatch import"), ".");
}

export default function fleet(page) {
  page.title = "Fleet";
  const { workload, model, label, by, metric, waste } = page.params, filters = { workload, model, label };
  const tiles = Object.fromEntries(["Hosts online", "GPUs", "Mean utilisation", "Mean SM activity", "Wasted GPU-hours"].map((name) => [name, h("div", tile(name, UNKNOWN))]));
  const setTile = (name, ...content) => fill(tiles[name], tile(name, ...content));

  let latestFacets;
  const controls = page.live(() => (latestFacets = page.get("/views/facets", page.period)), (facets) => {
    const offline = facets.agents - facets.agents_online;
    if (!facets.agents) setTile("Hosts online", UNKNOWN, "No host runs an agent");
    else setTile("Hosts online", [number(facets.agents_online), h("small", ` of ${number(facets.agents)}`)],
      offline ? link(["hosts"], `${number(offline)} offline`, { show: "offline" }) : "None offline");
    const labels = Object.keys(facets.labels).map((name) => [`label:${name}`, `By ${name}`]);
    return h(".actions", fleetFilters(facets),
      choice("by", "Group", [["workload", "By workload"], ["model", "By model"], ["host", "By host"], ...labels], "workload"),
      choice("metric", "Metric", MAIN_METRICS.map((name) => [name, metricTitle(name)]), "util_pct"));
  });

  let latestMap; // The waste report waits for it, or the two would compete for the collector's time.
  const loadMap = () => (latestMap = page.get("/views/heat-map", { ...page.period, ...filters, by, metric }));
  const map = page.live(() => withCoverage(page, filters, loadMap, (map) => !map.gpus), ([map, coverage]) => {
    setTile("GPUs", map.gpus ? number(map.gpus) : UNKNOWN, map.gpus > 0 && `on ${count(map.hosts, "host")}`);
    setTile("Mean utilisation", percent(map.mean_util_pct), "Time with a kernel running");
    setTile("Mean SM activity", percent(map.mean_sm_active_pct), map.sm_gpus ? `of the ${count(map.sm_gpus, "GPU")} that report it` : map.gpus > 0 && "No GPU here reports it");
    return map.gpus ? heatMap(map, grouping(page.params)) : nothing(coverage, filters);
  });

  const wasteBy = WASTE_GROUPINGS.includes(waste) || /^label:./.test(waste) ? waste : null;
  const labelNames = () => latestFacets.then((facets) => Object.keys(facets.labels), () => []);
  const wasted = page.live(() => Promise.all([latestMap.catch(() => {}).then(() => page.get("/waste", { ...page.period, by: wasteBy })), labelNames()]), ([report, labels]) => {
    const { gpu_hours: hours, observed_gpu_hours: observed, cost } = report.total;
    if (report.pending_hosts) setTile("Wasted GPU-hours", observed ? number(hours) : UNKNOWN, "Incomplete: still being counted");
    else setTile("Wasted GPU-hours", observed ? number(hours) : UNKNOWN, observed > 0 && [`${share(hours / observed)} of the fleet's`, cost !== null && ` · ${money(cost, report.currency)}`, h("div", wastePeriod(report.since, report.until))]);
    return wasteCard(report, labels);
  }, 30);

  return [
    heading("Fleet", null, rangePicker()),
    pendingBanner(page),
    page.live(() => page.get("/incidents", { state: "open", order: "severity", ...filters, limit: MAX_INCIDENTS }), (open) => attention(open, filters)),
    h(".tiles", Object.values(tiles)),
    card(["GPUs over time", controls], map),
    wasted,
  ];
}
