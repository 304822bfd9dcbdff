// One capture: its progress while it is being taken, and then its verdict and its report.

import benchmark from "../capture/benchmark.js";
import job from "../capture/job.js";
import kernels from "../capture/kernels.js";
import { hostsCard, jobLink, peerLink } from "../capture/related.js";
import trace from "../capture/trace.js";
import { OPEN_STATES, captureState, describe, isOpen, startsLater, subjectOf } from "../components/capture-list.js";
import { formDialog, notice } from "../components/dialog.js";
import { action, field, heading, hostLink, note, select, sentence, toast, workloadLink } from "../components/widgets.js";
import { apiUrl, call, path, post } from "../core/api.js";
import { TRACE_KINDS, canBeBaseline, isHealthy, isTrace, isWholeJob, resultOf, takenAt } from "../core/captures.js";
import { h } from "../core/dom.js";
import { bytes, dayAndMinute, second } from "../core/format.js";
import { nameOf, toolName } from "../core/names.js";
import { go, to } from "../core/route.js";
import { may } from "../core/session.js";

const REPORTS = new Map(Object.entries({ trace, job, kernels, benchmark })), OPERATOR = { role: "operator" };

const followEveryS = ({ state }) => (state === "queued" ? 1 : 0.4);

function progress(capture) {
  const { state, received_bytes: received, size_bytes: size, message } = capture, isSending = state === "uploading" && size;
  const steps = capture.origin === "file" ? ["analysing"] : OPEN_STATES;
  return h("section.card", { role: "status" },
    h("ol.steps", [...steps, "done"].map((step) => h("li", { "aria-current": step === state && "step" }, step === "running" ? "Recording" : nameOf(step)))),
    h("progress", { "aria-label": "Progress", ...(isSending && { value: received ?? 0, max: size }) }),
    note(isSending ? `${bytes(received ?? 0)} of ${bytes(size)}` : startsLater(capture) ? `It starts at ${second(capture.not_before)}, because its schedule spreads out each run.` : sentence(message)));
}

async function chooseBaseline(page, capture) {
  const lists = await Promise.all((isTrace(capture) ? TRACE_KINDS : [capture.kind]).map((kind) => page.get("/captures", { state: "done", kind, limit: 200 })));
  const others = lists.flat().filter((each) => canBeBaseline(each) && each.id !== capture.id);
  if (!others.length) return notice("Nothing to compare with", h("p", "Take another capture of this kind, or drop a file on the page."));
  const likeness = ({ id, workload, problem }) => 4 * (id === capture.baseline) + 2 * (workload === capture.workload) + !problem;
  const options = others.sort((a, b) => likeness(b) - likeness(a))
    .map((each) => [each.id, `${describe(each)}: ${resultOf(each)} (${each.id.slice(0, 6)})`]);
  formDialog("Compare", field("Baseline", select({ name: "baseline" }, options), "The healthy one, or the one from before."), "Compare",
    ({ baseline }) => go(to(["compare", capture.id], { baseline })));
}

const download = (text, route, name = "") => h("a.button", { href: apiUrl(route), download: name }, text);

async function fetchRawReport(page, id) {
  let capture = await post(path`/captures/${id}/raw-report`);
  toast("The host has been asked for its report.");
  while (capture.raw_report === "requested") capture = await page.getPatiently(path`/captures/${id}`, { after: capture.revision, wait_s: 20 });
  if (capture.raw_report !== "stored") throw new Error(capture.raw_report_message ?? "The host did not send its report.");
  download("", path`/captures/${id}/raw-report`).click();
}

async function cancel(page, id) {
  if ((await post(path`/captures/${id}/cancel`)).state !== "cancelled") toast("It is too late to cancel: the capture has ended.");
  await page.refresh();
}

function remove(page, capture) {
  const what = isWholeJob(capture) ? "The job's diagnosis and its hosts' captures are deleted" : "Its files and its diagnosis are deleted";
  formDialog("Delete this capture?", [h("p", describe(capture)), h("p", `${what} for everyone. This cannot be undone.`)], "Delete", async () => {
    await call("DELETE", path`/captures/${capture.id}`);
    toast("The capture is deleted.");
    if (!page.signal.aborted) location.replace(to(["captures"]));
  });
}

function buttons(page, capture) {
  const { id } = capture;
  if (isOpen(capture)) return action("Cancel", () => cancel(page, id), OPERATOR);
  const isGuarded = capture.origin === "file" && !isTrace(capture) && !may("operator"), file = isTrace(capture) ? "Download the trace" : "Download the file";
  const results = capture.state === "done" && [
    capture.downloadable && [action("Compare", () => chooseBaseline(page, capture)), isGuarded ? action(file, null, OPERATOR) : download(file, path`/captures/${id}/file`)],
    download("Download JSON", path`/captures/${id}/report`, `capture-${id}.json`),
    capture.raw_report && action("Download the raw report", () => fetchRawReport(page, id), OPERATOR),
  ];
  return [results, action("Delete", () => remove(page, capture), OPERATOR)];
}

function title(page, capture) {
  const about = [dayAndMinute(takenAt(capture)), toolName(capture.tool), capture.gpu_model, `asked for by ${capture.requested_by}`].filter(Boolean).join(" · ");
  const places = [capture.host && hostLink(capture.host), capture.workload && workloadLink(capture.workload)];
  return heading(subjectOf(capture), [captureState(capture), places, h("span", about)], buttons(page, capture));
}

async function load(page, id) {
  const capture = await page.get(path`/captures/${id}`);
  return [capture, capture.state === "done" && (await page.get(path`/captures/${capture.id}/report`).catch((error) => {
    if (error.status !== 404) throw error;
    return { verdict: capture.verdict, warnings: [error.message] };
  }))];
}

function outcome(page, capture, report) {
  if (!report) return h("section.card.verdict.bad", h("p.lead", sentence(capture.message ?? nameOf(capture.state))));
  return [
    h(`section.card.verdict.${capture.problem || report.error ? "bad" : isHealthy(capture) ? "good" : "warn"}`, h("p.lead", sentence(report.verdict)),
      [...new Set([...capture.warnings, ...report.warnings])].map((warning) => note(sentence(warning))),
      capture.baseline && peerLink(page, capture)),
    REPORTS.get(report.kind)?.(report, page, capture),
  ];
}

export default function capture(page, id) {
  page.title = "Capture";
  let whole, hosts;
  return page.live(() => load(page, id), ([now, report]) => {
    whole ??= jobLink(page, now);
    hosts ??= hostsCard(page, now);
    return [title(page, now), whole, isOpen(now) ? progress(now) : outcome(page, now, report), hosts];
  }, ([now]) => (isOpen(now) ? followEveryS(now) : 0));
}
