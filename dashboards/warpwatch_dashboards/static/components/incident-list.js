// Incidents as a list, each with what it is, where, and since when.

import { h } from "../core/dom.js";
import { count, duration } from "../core/format.js";
import { nameOf } from "../core/names.js";
import { to } from "../core/route.js";
import { badge, card, link, sentence, when } from "./widgets.js";

const OPEN_SHOWN = 5;

export const isSilenced = (incident) => incident.is_silenced;
export const needsAttention = (incident) => incident.state === "open" && !incident.acknowledged && !isSilenced(incident);

export function incidentState(incident) {
  const severity = nameOf(incident.severity);
  if (incident.state !== "open") return [badge(severity), badge(nameOf(incident.state), incident.state === "resolved" ? "good" : "plain")];
  return [badge(severity, incident.severity === "critical" ? "bad" : "warn"), badge(isSilenced(incident) ? "Silenced" : incident.acknowledged ? "Acknowledged" : "Open")];
}

export function placeOf({ host, gpu, hosts, gpus }) {
  if (host === null) return `${count(gpus, "GPU")} on ${count(hosts, "host")}`;
  return gpu === null ? host : `${host} · GPU ${gpu}`;
}

export const incidentList = (incidents) => h("ul.incidents", incidents.map((incident) => h("li", h("a", { href: to(["incidents", incident.id]) },
  h(".what", h("strong", nameOf(incident.kind)), h("small", placeOf(incident))),
  h(".headline", sentence(incident.headline)),
  h(".state", incidentState(incident), h("small", when(incident.start),
    incident.end && `, for ${duration((Date.parse(incident.end) - Date.parse(incident.start)) / 1000)}`))))));

export const openIncidents = (page, filters) => page.live(() => page.get("/incidents", { ...filters, state: "open", order: "severity", limit: OPEN_SHOWN + 1 }),
  (open) => open.length > 0 && card(["Open incidents", open.length > OPEN_SHOWN && link(["incidents"], "There are more", filters)], incidentList(open.slice(0, OPEN_SHOWN))));
