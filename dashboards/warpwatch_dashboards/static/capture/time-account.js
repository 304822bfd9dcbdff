// Where a GPU's time went: busy, and idle by cause. The colours are the timeline's.

import { h } from "../core/dom.js";
import { count, milliseconds, share } from "../core/format.js";
import { nameOf } from "../core/names.js";
import { CAUSES, GREY } from "../timeline/look.js";
import { accountBar, allIdle, busyParts } from "./account-bar.js";

const LEAST_SHARE = 0.005;

export const causeOf = ({ cause, subject, evidence }) => [nameOf(evidence?.hangs ? "hang" : cause), subject].filter(Boolean).join(": ");

export const hasOperations = (gpu) => gpu.kernels + gpu.copies + gpu.memsets + gpu.graph_launches > 0;

export function timeAccount({ gpus, idle, iterations }) {
  return gpus.map((gpu) => {
    const parts = [
      ...busyParts(gpu), ...(idle.length ? [] : [allIdle(gpu)]),
      ...idle.filter(({ device }) => device === gpu.device).map((line) => ({ name: `Idle · ${causeOf(line)}`, part: line.share, colour: CAUSES[line.cause] ?? GREY, kind: "idle" })),
    ];
    const loop = iterations.find(({ device }) => device === gpu.device);
    const counters = [["SMs", gpu.sm_fraction], ["tensor cores", gpu.tensor_fraction], ["DRAM", gpu.dram_fraction]]
      .filter(([, part]) => part != null).map(([name, part]) => `· ${name} ${share(part)}`);
    const about = [hasOperations(gpu) && count(gpu.kernels, "kernel"), `over ${milliseconds(gpu.span_ms)}`, ...counters, loop && `· ${count(loop.count, "iteration")} of ${milliseconds(loop.period_ms)}, p95 ${milliseconds(loop.p95_ms)}`];
    return [
      h("h3", `GPU ${gpu.device}, ${gpu.name} `, h("small", about.filter(Boolean).join(" "))),
      accountBar(parts),
      h(".legend", parts.filter(({ part }, at) => !at || part >= LEAST_SHARE).map(({ name, part, colour, kind }) =>
        h("span", h(`span.patch.${kind}`, { style: { backgroundColor: colour } }), h("span.name", { title: name }, name), h("b", share(part))))),
    ];
  });
}
