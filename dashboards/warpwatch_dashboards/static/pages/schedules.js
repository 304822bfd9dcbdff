// Captures that repeat: the collector's schedules, and those in hosts' own policies.

import { OPEN_STATES, toneOf } from "../components/capture-list.js";
import { captureTabs } from "../components/capture-tabs.js";
import { formDialog } from "../components/dialog.js";
import { addSchedule, editSchedule, labelsOf } from "../components/schedule-form.js";
import { controls, numeric, prose, table, text } from "../components/table.js";
import { action, badge, card, empty, heading, hostLink, link, note, sentence, when } from "../components/widgets.js";
import { call, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration, number, second } from "../core/format.js";

const OPERATOR = { role: "operator" }, SOON_MS = 10000;

const rhythm = ({ cron, every_s: seconds, timezone }) => (cron ? [cron, timezone].filter(Boolean).join(" ") : `Every ${duration(seconds)}`);
const hostsOf = ({ host, selector, max_hosts: most }) => (host ?? (labelsOf(selector) || "All")) + (most ? `, ${number(most)} each time` : "");
const orDefault = (value) => value ?? h("span.muted", "Default");
const toolOf = ({ tool, preset }) => [tool, preset].filter(Boolean).join(", ") || null;

function outcomes({ last_run: ran, last_captures: asked, last_states: states }) {
  if (!ran) return [["Not run yet", "plain"]];
  if (!asked) return [["Nothing captured", "warn"]];
  return Object.entries(states ?? {}).map(([state, captures]) => [`${number(captures)} ${state === "done" ? "taken" : state}`, state === "done" ? "good" : toneOf({ state })]);
}

function lastRun(_, schedule) {
  const { last_run: ran, last_message: message, next_start: start } = schedule;
  return [
    h(".actions", outcomes(schedule).map((outcome) => badge(...outcome)), ran && h("small", schedule.last_states?.done ? "Began " : "Was due ", when(ran))),
    start && note(`The next capture starts at ${second(start)}.`), message && note(sentence(message)),
  ];
}

function ours(page, schedules) {
  if (!schedules.length) return empty("No schedules", "A daily capture shows how a workload's kernels change over the weeks, and gives incidents a healthy one to compare with.");
  const buttons = (schedule, { name, paused } = schedule) => [
    action("Edit", () => editSchedule(page, schedule), OPERATOR),
    action(paused ? "Resume" : "Pause", () => post(path`/schedules/${name}/${paused ? "resume" : "pause"}`).then(page.refresh), OPERATOR),
    action("Remove", () => formDialog(`Remove ${name}?`, h("p", "Its captures stay."), "Remove", () => call("DELETE", path`/schedules/${name}`).then(page.refresh)), OPERATOR),
  ];
  return [
    schedules.map(({ name, paused, warnings }) => !paused && warnings.length > 0 && h("p", badge(name, "warn"), " ", sentence(warnings.join(" ")))),
    h(".wrapped", table("schedules", [
      text("Name", "name", (schedule) => link(["captures"], schedule, { schedule })),
      prose("Last run", (each) => outcomes(each).map(([words]) => words).join(", "), lastRun), text("Workload", (each) => each.workload ?? each.job ?? "Any"),
      text("Hosts", hostsOf), numeric("Seconds", "seconds", orDefault), text("Tool", toolOf, orDefault), text("When", rhythm),
      text("Next run", "next_run", (time, { paused }) => (paused ? badge("Paused") : when(time))),
      text("Set by", (each) => each.edited_by ?? each.created_by, (by) => h("span", { title: by }, by.replace(/ \((token|sso) \w+\)$/, ""))), controls(buttons),
    ], schedules)),
  ];
}

const isChanging = ({ paused, next_run: next, last_states: states }) => (!paused && Date.parse(next) < Date.now() + SOON_MS) || OPEN_STATES.some((state) => states?.[state]);

function theirs(offers) {
  const rows = offers.flatMap(({ host, schedules }) => schedules.map((schedule) => ({ host, ...schedule })));
  return rows.length > 0 && card("In hosts' own policies", table("host-schedules",
    [text("Host", "host", (host) => hostLink(host)), text("Name", "name"), text("Workload", (each) => each.workload ?? each.job ?? "Any"), numeric("Seconds", "seconds"), text("Tool", "tool"), text("When", rhythm)], rows));
}

export default function schedules(page) {
  page.title = "Schedules";
  return [
    heading("Schedules", null, captureTabs("Schedules"), action("New schedule", () => addSchedule(page), { ...OPERATOR, primary: true })),
    card("On the collector", page.live(() => page.get("/schedules"), (found) => ours(page, found), (found) => (found.some(isChanging) ? 2 : 10))),
    page.live(() => page.get("/capture-offers"), theirs, 60),
  ];
}
