// The fleet: what needs attention, every GPU over time, and what is wasted.

import { choice, fleetFilters } from "../components/filters.js";
import { heatMap } from "../components/heat-map.js";
import { incidentList, needsAttention } from "../components/incident-list.js";
import { rangePicker } from "../components/range-picker.js";
import { WASTE_GROUPINGS, money, wasteCard } from "../components/waste.js";
import { card, empty, heading, link, tile } from "../components/widgets.js";
import { fill, h } from "../core/dom.js";
import { UNKNOWN, count, number, percent, share } from "../core/format.js";
import { MAIN_METRICS, metricTitle } from "../core/names.js";
import { here, to } from "../core/route.js";

const INCIDENTS_SHOWN = 5, MAX_INCIDENTS = 200;

function attention(incidents) {
  const waiting = incidents.filter(needsAttention), handled = incidents.length - waiting.length;
  const all = link(["incidents"], waiting.length > INCIDENTS_SHOWN ? `All ${waiting.length}${incidents.length === MAX_INCIDENTS ? " and more" : ""}` : "All incidents");
  if (!waiting.length) return h(".calm", h("strong", "No incident needs attention."), handled > 0 && `${count(handled, "open incident")} acknowledged or silenced.`, all);
  return card(["Needs attention", all], incidentList(waiting.slice(0, INCIDENTS_SHOWN)));
}

/** A group's heading narrows the map to that group, and splits it by host. */
function grouping({ by = "workload", label }) {
  const name = by.replace(/^label:/, "");
  if (by === "host") return { by, address: (host) => to(["hosts", host]) };
  return { by: name, address: (value) => here({ by: "host", ...(name === by ? { [by]: value } : { label: [...label, `${name}=${value}`] }) }) };
}

function nothing({ workload, model, label }) {
  if (workload || model || label.length) return empty("No GPU matches these filters in this range", link([], "Clear the filters"));
  return empty("No samples in this range", "Choose a longer range, or ", link(["settings"], "add a host"), ". ", h("code", "warpwatch import"), " loads history from a file.");
}

export default function fleet(page) {
  page.title = "Fleet";
  const { workload, model, label, by, metric, waste } = page.params;
  const tiles = Object.fromEntries(["Hosts online", "GPUs", "Mean utilisation", "Mean SM activity", "Wasted GPU-hours"].map((name) => [name, h("div", tile(name, UNKNOWN))]));
  const setTile = (name, ...content) => fill(tiles[name], tile(name, ...content));

  let latestFacets;
  const controls = page.live(() => (latestFacets = page.get("/views/facets", page.period)), (facets) => {
    const offline = facets.agents - facets.agents_online;
    setTile("Hosts online", [number(facets.agents_online), h("small", ` of ${number(facets.agents)}`)],
      offline ? link(["hosts"], `${number(offline)} offline`, { show: "offline" }) : "None offline");
    const labels = Object.keys(facets.labels).map((name) => [`label:${name}`, `By ${name}`]);
    return h(".actions", fleetFilters(facets),
      choice("by", "Group", [["workload", "By workload"], ["model", "By model"], ["host", "By host"], ...labels], "workload"),
      choice("metric", "Metric", MAIN_METRICS.map((name) => [name, metricTitle(name)]), "util_pct"));
  });

  let latestMap; // The waste report waits for it, or the two would compete for the collector's time.
  const map = page.live(() => (latestMap = page.get("/views/heat-map", { ...page.period, workload, model, label, by, metric })), (map) => {
    setTile("GPUs", number(map.gpus), `on ${count(map.hosts, "host")}`);
    setTile("Mean utilisation", percent(map.mean_util_pct), "Time with a kernel running");
    setTile("Mean SM activity", percent(map.mean_sm_active_pct), map.sm_gpus ? `of the ${count(map.sm_gpus, "GPU")} that report it` : "Needs Hopper or later");
    return map.gpus ? heatMap(map, grouping(page.params)) : nothing(page.params);
  });

  const wasteBy = WASTE_GROUPINGS.includes(waste) || /^label:./.test(waste) ? waste : null;
  const labelNames = () => latestFacets.then((facets) => Object.keys(facets.labels), () => []);
  const wasted = page.live(() => Promise.all([latestMap.catch(() => {}).then(() => page.get("/waste", { ...page.period, by: wasteBy })), labelNames()]), ([report, labels]) => {
    const { gpu_hours: hours, observed_gpu_hours: observed, cost } = report.total;
    setTile("Wasted GPU-hours", observed ? number(hours) : UNKNOWN, observed > 0 && [`${share(hours / observed)} of the fleet's`, cost !== null && ` · ${money(cost, report.currency)}`]);
    return wasteCard(report, labels);
  }, 30);

  return [
    heading("Fleet", null, rangePicker()),
    page.live(() => page.get("/incidents", { state: "open", workload, limit: MAX_INCIDENTS }), attention),
    h(".tiles", Object.values(tiles)),
    card(["GPUs over time", controls], map),
    wasted,
  ];
}
