// Incidents: the open ones by severity, and then the newest.

import { choice, fleetFilters } from "../components/filters.js";
import { incidentList } from "../components/incident-list.js";
import { rangePicker } from "../components/range-picker.js";
import { card, empty, heading, link } from "../components/widgets.js";
import { h } from "../core/dom.js";
import { KINDS, nameOf } from "../core/names.js";
import { here } from "../core/route.js";

const PAGE = 50, MAX_INCIDENTS = 10000;

export default function incidents(page) {
  page.title = "Incidents";
  const { state, kind, severity, host, workload, model, label } = page.params, limit = Math.min(Number(page.params.limit) || PAGE, MAX_INCIDENTS);
  const filters = { state, kind, severity, host, workload, model, label }, isFiltered = Object.values(filters).flat().some(Boolean);
  const list = (found) => (found.length ? [found.length === limit && h("a", { href: here({ limit: 4 * limit }) }, `These are the first ${limit}. Show more`), incidentList(found)] :
    isFiltered ? empty("No incident matches these filters in this range", link(["incidents"], "Clear the filters")) :
      empty("No incidents in this range", "The detectors watch live hosts. For imported history, run ", h("code", "warpwatch detect"), " on the file."));
  return [
    heading("Incidents", null, rangePicker()),
    card(["Open ones by severity, then the newest",
      choice("state", "State", [["", "Any state"], ...["open", "resolved", "merged"].map((each) => [each, nameOf(each)])]),
      choice("kind", "Kind", [["", "Any kind"], ...KINDS]),
      choice("severity", "Severity", [["", "Any severity"], ...["critical", "warning"].map((each) => [each, nameOf(each)])]),
      page.live(() => page.get("/views/facets", page.period), (facets) => h(".actions", fleetFilters(facets)), 60),
      host && h("a.chip", { href: here({ host: null }), "aria-label": `Remove the filter ${host}` }, host, " ×")],
    page.live(() => page.get("/incidents", { ...page.period, ...filters, order: "severity", limit }), list)),
  ];
}
