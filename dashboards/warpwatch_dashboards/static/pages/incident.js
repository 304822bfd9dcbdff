// One incident: its diagnosis, its evidence, what changed, and what people have done about it.

import { captureButton } from "../components/capture-button.js";
import { formDialog, notice } from "../components/dialog.js";
import { incidentState, isSilenced, placeOf } from "../components/incident-list.js";
import { lineStyle } from "../components/plot.js";
import { axisOf } from "../components/scrub.js";
import { timeChart } from "../components/time-chart.js";
import { action, badge, card, empty, facts, field, heading, hostLink, link, note, select, sentence, when, workloadLink } from "../components/widgets.js";
import { call, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { dayAndMinute, duration, number } from "../core/format.js";
import { nameOf } from "../core/names.js";
import { fixedRange, to } from "../core/route.js";

const SILENCES_S = [3600, 4 * 3600, 86400, 7 * 86400, 30 * 86400], MEMBERS_SHOWN = 24, HOUR_MS = 36e5;
const SEARCH = {
  waiting: ["Waiting to capture", "busy"], capturing: ["Capturing", "busy"], done: ["Diagnosed", "plain"],
  skipped: ["Not captured", "plain"], failed: ["The capture failed", "bad"],
};

function buttons(page, incident, fromFile) {
  const route = path`/incidents/${incident.id}`, operator = { role: "operator" }, [worst] = incident.members;
  const tell = ({ notice: text }) => page.refresh().then(() => text && notice("This incident was already being handled", h("p", text), h("p", "Every note is kept, with its author.")));
  const ask = (verb, fields, send) => action(verb, () => formDialog(`${verb} this incident`,
    [fields(), field("Note", h("input", { name: "note", maxlength: 1000 }), "Optional.")], verb, (values) => send(values).then(tell)), operator);
  const addNote = () => formDialog("Add a note", field("Note", h("input", { name: "note", maxlength: 1000, required: true })), "Add",
    (values) => post(`${route}/acknowledge`, values).then(page.refresh));
  const length = () => field("Send no alerts for", select({ name: "seconds" }, SILENCES_S.map((seconds) => [seconds, duration(seconds)])));
  return incident.state === "open" && [
    incident.acknowledged ? action("Add a note", addNote, operator) : ask("Acknowledge", () => null, (values) => post(`${route}/acknowledge`, values)),
    isSilenced(incident) ? action("End the silence", () => call("DELETE", `${route}/silence`).then(page.refresh), operator) :
      ask("Silence", length, ({ seconds, note }) => post(`${route}/silence`, { seconds: Number(seconds), note })),
    !fromFile && captureButton(() => ({ host: worst?.host, workload: incident.workload })),
  ];
}

function verdict({ headline, state, diagnosis, merged_into: wider }) {
  const { capture, baseline, advice, message, compared_with: other } = diagnosis ?? {};
  return h(`section.card.verdict.${{ open: "bad", resolved: "good" }[state] ?? ""}`,
    h("p.lead", sentence(headline)), advice && h("p", sentence(advice)), message && note(sentence(message)),
    wider && h("p", "It turned out to be part of ", link(["incidents", wider], "a wider incident"), "."),
    diagnosis && h(".actions",
      capture && h("a.button", { href: to(["captures", capture]) }, "Open the capture"),
      diagnosis.state === "done" && capture && baseline && h("a.button", { href: to(["compare", capture], { baseline }) }, other === "peer" ? "Compare with a healthy peer" : "Compare with an earlier capture"),
      badge(...(SEARCH[diagnosis.state] ?? [nameOf(diagnosis.state)]))));
}

function details(incident, around) {
  const by = (who, time) => [`by ${who}, `, when(time)];
  const gpus = (some) => (some.length ? h(".actions", some.slice(0, MEMBERS_SHOWN).map(({ host, gpu }) => h("span.chip", hostLink(host, gpu, around))),
    some.length > MEMBERS_SHOWN && `and ${number(some.length - MEMBERS_SHOWN)} more`) : null);
  const touched = incident.workloads.length ? incident.workloads : [incident.workload].filter(Boolean);
  return card("Details", facts([
    ["Started", dayAndMinute(incident.start)], ["Detected", dayAndMinute(incident.detected)], ["Ended", incident.end && dayAndMinute(incident.end)],
    ["Severity", nameOf(incident.severity)], ["Workload", touched.length ? h(".actions", touched.map((name) => workloadLink(name))) : null],
    ["Affected", gpus(incident.members)], ["Healthy peers", gpus(incident.peers)],
    ["Acknowledged", incident.acknowledged && by(incident.acknowledged_by, incident.acknowledged)],
    ["Silenced", isSilenced(incident) ? `by ${incident.silenced_by}, until ${dayAndMinute(incident.silenced_until)}` : null],
  ]));
}

const evidenceFacts = (incident) => facts(incident.facts.map(({ label, text, time }) => [label, time ? dayAndMinute(time) : text]));

const notes = (written) => written.length > 0 && card("Notes", h("ul.notes", written.map(({ text, by, time }) =>
  h("li", h("p", text), h("small", by ? [`${by}, `, when(time)] : "The author was not recorded")))));

const changes = (found, fromFile) => card("What changed", found.length ? facts(found.map(({ time, summary }) => [dayAndMinute(time), summary])) :
  fromFile ? empty("Changes are not known", "The samples come from a file, which lists no images, commands or drivers.") :
  empty("No change was seen near the onset", "Agents watch images, commands, drivers and power modes."));

function evidenceChart(chart, { start, end }, around) {
  if (!chart.times.length) return empty("No samples are left from that time");
  const lines = chart.lines.map(({ host, gpu, role, values }, at) => ({
    name: `${host} · GPU ${gpu}${role === "peer" ? " (peer)" : ""}`, values, href: to(["hosts", host], { gpu, ...around }),
    style: role === "peer" ? { ...lineStyle(0), width: 1 } : { ...lineStyle(at + 1), width: 2 },
  }));
  return timeChart({
    title: chart.title, unit: chart.unit, axis: axisOf(chart), lines, expected: chart.expected,
    marks: [{ kind: "incident", start, end }], height: 250, zooms: false,
  });
}

export default function incident(page, id) {
  page.title = "Incident";
  const load = () => Promise.all([page.get(path`/incidents/${id}`), page.get(path`/incidents/${id}/chart`)]);
  return page.live(load, ([found, chart]) => {
    const start = Date.parse(found.start), isRecent = !found.end && Date.now() - start < 5 * HOUR_MS;
    const around = isRecent ? { range: "6h" } : fixedRange(start - 2 * HOUR_MS, Math.min(Date.now(), (Date.parse(found.end) || Infinity) + 2 * HOUR_MS));
    return [
      heading(`${nameOf(found.kind)}: ${placeOf(found)}`, [incidentState(found), h("span", "Started ", when(found.start))], buttons(page, found, chart.from_file)),
      verdict(found), notes(found.notes), card("Evidence", evidenceFacts(found), evidenceChart(chart, found, around)), h(".columns", details(found, around), changes(found.changes, chart.from_file)),
    ];
  }, 5);
}
