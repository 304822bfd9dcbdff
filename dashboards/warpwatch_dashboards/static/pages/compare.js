// Two captures side by side, and what changed from the baseline to the other.

import { causeOf, timeAccount } from "../capture/time-account.js";
import { timelineOf } from "../capture/timeline.js";
import { captureState, describe, isOpen } from "../components/capture-list.js";
import { label } from "../components/kernel-label.js";
import { code, numeric, prose, table, text } from "../components/table.js";
import { badge, card, empty, heading, link, note, sentence } from "../components/widgets.js";
import { path } from "../core/api.js";
import { canBeBaseline, isHealthy, isTrace, timeApart } from "../core/captures.js";
import { h } from "../core/dom.js";
import { UNKNOWN, milliseconds } from "../core/format.js";
import { to } from "../core/route.js";

const inWords = (rows) => rows.map((row) => {
  const [cause, subject] = row.name.split(/: (.*)/s);
  return { ...row, name: causeOf({ cause, subject }) };
});

function changes(title, rows, { unit, kind, totals }, capture) {
  const longest = Math.max(...rows.flatMap((row) => [row.before_ms, row.after_ms])) || 1;
  const bars = (_, row) => !row.not_recorded && h("span.bars", [row.before_ms, row.after_ms].map((ms) => h("span", { style: { width: `${(100 * ms) / longest}%` } })));
  const verdict = ({ significant, change_ms: change, not_recorded: missing }) => (missing ? "Not recorded" : significant ? (change > 0 ? "Slower" : "Faster") : "No clear change");
  const measured = (side) => (row) => (row.not_recorded === side ? null : row[`${side}_ms`]);
  const device = new Set(totals.map((total) => total.device)).size > 1 ? [numeric("GPU", "device")] : [];
  return rows.length > 0 && card([title, unit.startsWith("per ") ? `P${unit.slice(1)}` : `For ${unit}`], h(".stacked", table(title.toLowerCase(), [
    ...device, (title !== "Kernels" ? prose : kind === "kernels" ? code : label)("Name", "name", title === "In all" ? sentence : undefined), numeric("Baseline", measured("before"), milliseconds), numeric("This one", measured("after"), milliseconds),
    text("", () => null, bars),
    numeric("Change", (row) => (row.not_recorded ? null : row.change_ms), (ms, row) => row.not_recorded ? UNKNOWN : [`${ms > 0 ? "+" : ""}${milliseconds(ms)}`, h("small", ` ± ${milliseconds(row.margin_ms)}`)]),
    text("Verdict", verdict, (word) => badge(word, { Slower: "bad", Faster: isHealthy(capture) ? "good" : "busy" }[word])),
  ], rows, { limit: 8 })));
}

function side(role, capture, report) {
  return card([role, captureState(capture), link(["captures", capture.id], describe(capture))],
    h("p", sentence(report.verdict)), isTrace(report) && timeAccount(report));
}

function unfinished(role, capture) {
  return card([role, captureState(capture), link(["captures", capture.id], describe(capture))],
    h("p", capture.state === "done" ? sentence(capture.verdict) : [isOpen(capture) ? `It is still ${capture.state}. ` : "It has no result. ", sentence(capture.message)]));
}

export default function compare(page, id) {
  page.title = "Comparison";
  const { baseline } = page.params;
  if (!baseline) return empty("The address names no baseline", link(["captures", id], "Open the capture"), " and press Compare.");
  const both = (suffix) => Promise.all([baseline, id].map((each) => page.get(path`/captures/${each}` + suffix)));
  const swap = h("a.button", { href: to(["compare", baseline], { baseline: id }), hidden: true }, "Swap them");
  const load = async () => {
    const captures = await both("");
    if (captures.some(({ state }) => state !== "done")) return [captures];
    const results = await Promise.all([both("/report"), page.get(path`/captures/${id}/diff`, { baseline })]);
    swap.hidden = !canBeBaseline(captures[1]);
    return [captures, ...results];
  };
  const roles = ["Baseline", "This one"], canFinish = (captures) => captures.every((each) => isOpen(each) || each.state === "done");
  const waiting = (captures) => [
    h("section.card.verdict.warn", { role: "status" }, h("p.lead", canFinish(captures) ? "The comparison appears when both captures are done." : "They cannot be compared, because a capture has no result.")),
    h(".columns", roles.map((role, at) => unfinished(role, captures[at]))),
  ];
  return [
    heading("Comparison", null, swap),
    page.live(load, ([captures, reports, diff]) => !diff ? waiting(captures) : [
      h(`section.card.verdict.${diff.regression ? "bad" : isHealthy(captures[1]) && !diff.inconclusive ? "good" : "warn"}`, h("p.lead", sentence(diff.headline)),
        [timeApart(...captures), ...diff.warnings].map((warning) => warning && note(sentence(warning)))),
      h(".columns", roles.map((role, at) => side(role, captures[at], reports[at]))),
      isTrace(diff) && h(".columns", roles.map((role, at) => card(`${role}: timeline`, timelineOf(page, captures[at].id, ["baseline_ns", "ns"][at]).node))),
      changes("In all", diff.totals, diff, captures[1]), changes("Where the time went", diff.account ?? [], diff, captures[1]),
      diff.kind === "benchmark" ? changes("Steps", inWords(diff.stages), diff, captures[1]) : changes("Stages", diff.stages, diff, captures[1]),
      changes(diff.kind === "kernels" ? "Limits" : "Idle time", inWords(diff.causes), diff, captures[1]),
      changes("Functions, on the CPU", diff.functions, diff, captures[1]),
      changes(diff.kind === "benchmark" ? "Layers" : "Kernels", diff.kernels, diff, captures[1]),
    ], ([captures]) => (captures.some(isOpen) ? 1 : 0)),
  ];
}
