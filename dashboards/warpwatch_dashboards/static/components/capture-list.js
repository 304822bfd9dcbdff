// Captures as a table.

import { isHealthy, isWholeJob, resultOf, takenAt } from "../core/captures.js";
import { h } from "../core/dom.js";
import { UNKNOWN, dayAndMinute, second, share } from "../core/format.js";
import { nameOf, toolName } from "../core/names.js";
import { to } from "../core/route.js";
import { numeric, prose, table, text } from "./table.js";
import { badge, empty, hostLink, sentence, when, workloadLink } from "./widgets.js";

export const OPEN_STATES = ["queued", "running", "uploading", "analysing"];
export const isOpen = ({ state }) => OPEN_STATES.includes(state);
export const subjectOf = ({ workload, job, host, file_name: file, all_ranks: allRanks }) => file ?? [workload ?? job, host ?? (allRanks && "all ranks")].filter(Boolean).join(" on ");
export const startsLater = ({ state, not_before: start }) => state === "queued" && Date.parse(start) > Date.now();
export const toneOf = (capture) => (isOpen(capture) ? "busy" : capture.state === "cancelled" ? "plain" : "bad");

export const describe = (capture) => [subjectOf({ ...capture, file_name: null }), capture.file_name, dayAndMinute(takenAt(capture))].filter(Boolean).join(", ");
const taken = (capture) => (startsLater(capture) ? `Starts at ${second(capture.not_before)}` : capture.state === "queued" ? "Not yet" : when(takenAt(capture)));

export function captureState(capture) {
  if (capture.state === "done") return badge(resultOf(capture), capture.problem ? "warn" : isHealthy(capture) ? "good" : "plain");
  return badge(nameOf(capture.state), toneOf(capture));
}

export function captureList(captures, { limit = 8, help = "Press Capture to record a running program." } = {}) {
  if (!captures.length) return empty("No captures", help);
  return h(".stacked", table("captures", [
    text("Taken", "created", (_, each) => h("a", { href: to(["captures", each.id]) }, taken(each))),
    text("Result", (each) => (each.state === "done" ? resultOf(each) : nameOf(each.state)), (_, each) => h("a", { href: to(["captures", each.id]) }, captureState(each))),
    text("Host", "host", (host, each) => (isWholeJob(each) ? "All ranks" : hostLink(host))),
    text("Workload", (each) => each.workload ?? each.job ?? each.file_name, (name, { workload }) => (workload ? workloadLink(workload) : name ?? UNKNOWN)),
    prose("Verdict", (each) => each.verdict ?? each.message, sentence),
    numeric("GPU busy", "busy_fraction", share), text("Tool", "tool", (tool) => toolName(tool) ?? UNKNOWN), text("Asked by", "origin", nameOf),
  ], captures, { limit }));
}
