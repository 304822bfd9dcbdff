// Idle and under-used GPU-hours.

import { h } from "../core/dom.js";
import { UNKNOWN, dayAndMinute, number } from "../core/format.js";
import { nameOf } from "../core/names.js";
import { go, here } from "../core/route.js";
import { numeric, table, text } from "./table.js";
import { card, empty, hostLink, meter, note, select, tabs, workloadLink } from "./widgets.js";

export const WASTE_GROUPINGS = ["workload", "user", "host", "namespace", "job"];

export const money = (amount, currency) => (amount == null ? UNKNOWN : `${number(amount)} ${currency}`);

export const wastePeriod = (since, until) => `${dayAndMinute(since)} to ${Date.parse(until) > Date.now() ? "now" : dayAndMinute(until)}`;

export function wasteCard({ since, until, by, rows, total, currency, idle_pct: idle, underused_pct: underused, pending_hosts: pending }, labels) {
  const show = { workload: workloadLink, host: (name) => hostLink(name) }[by] ?? ((name) => name);
  const label = by.startsWith("label:") ? by.slice("label:".length) : null;
  const part = (title, key) => total[key] > 0 && numeric(title, key, number);
  const columns = [
    text(label ?? nameOf(by), "name", (name) => (name === null ? h("span.muted", `No ${label ?? by}`) : show(name))),
    numeric("Wasted GPU-hours", "gpu_hours", (hours) => meter((100 * hours) / total.gpu_hours, number(hours))),
    numeric("Idle", "idle_gpu_hours", number), part("of it hung", "hung_gpu_hours"), part("of it reserved", "reserved_gpu_hours"),
    numeric("Under-used", "underused_gpu_hours", number), part("of it hollow", "hollow_gpu_hours"),
    numeric("Observed", "observed_gpu_hours", number), numeric("kWh", "energy_kwh", number),
    total.cost !== null && numeric("Cost", "cost", (cost) => money(cost, currency)),
  ].filter(Boolean);
  return card(["Waste across the whole fleet", h(".actions", tabs("Waste by", WASTE_GROUPINGS.map((each) => [nameOf(each), here({ waste: each }), each === by])),
    labels.length > 0 && select({ "aria-label": "Waste by label", onchange: ({ target }) => go(here({ waste: target.value || null })) },
      [["", "By label"], ...labels.map((name) => [`label:${name}`, `By ${name}`])], label === null ? "" : by))],
    note(`From ${wastePeriod(since, until)}. Waste is counted by the hour, so the range is widened to whole hours.`),
    pending > 0 && h(".pending", h("strong", "Waste is still being counted."), " Samples that have just arrived are missing from it."),
    rows.length ? table("waste", columns, rows, { limit: 8 }) :
      !pending && (total.observed_gpu_hours ? empty("Nothing was wasted in this range") : empty("Waste is not known", "No GPU's utilisation has been counted in this range.")),
    note(`An hour is idle under ${idle}% utilisation, and under-used under ${underused}%. Time in which a job hung, or had a GPU reserved with no process, is idle. A hollow hour is busy with few SMs.`));
}
