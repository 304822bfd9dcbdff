// Asks for a capture, from what the hosts say can be captured, and goes to its progress.

import { call, post } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { go, to } from "../core/route.js";
import { formDialog, notice } from "./dialog.js";
import { action, field, note, select, sentence, toast } from "./widgets.js";

const USUAL_SECONDS = 3, MAX_CHOICES = 500;

function explain(offers, targets) {
  const reasons = new Set([
    ...offers.map((offer) => offer.policy_problem),
    ...targets.map(({ offer, target }) => (offer.connected ? target.obstacle && `${target.workload}: ${target.obstacle}` : `${offer.host} is offline.`)),
  ].filter(Boolean));
  notice("Nothing can be captured", [...reasons].slice(0, 6).map((reason) => h("p", sentence(reason))),
    note("Any program on a GPU can be captured, on a host that is online and whose policy allows the tool ", h("code", "watch"), "."));
}

// A host offers a program once for each tool that can capture it.
const sameProgram = (a, b) => a.offer === b.offer && a.target.workload === b.target.workload && a.target.job === b.target.job &&
  a.target.slurm_job === b.target.slurm_job;

function options({ offer, target }, ready) {
  const usable = new Set(ready.filter((each) => sameProgram(each, { offer, target })).map((each) => each.target.tool));
  const tools = offer.tools.filter(({ name, obstacle }) => !obstacle && usable.has(name));
  const presets = tools.flatMap(({ name, presets }) => presets.map((preset) => [`${name}:${preset}`, `${name}, ${preset}`]));
  const peers = new Set(ready.filter((each) => each.target.workload === target.workload && each.target.slurm_job === target.slurm_job && each.offer !== offer).map((each) => each.offer.host));
  const most = offer.max_seconds ?? 3600;
  return [
    h(".pair",
      field("Seconds", h("input", { name: "seconds", type: "number", min: 0.1, max: most, step: "any", value: Math.min(USUAL_SECONDS, most) }), `The host allows up to ${most}.`),
      field("Tool", select({ name: "preset" }, [["", "The host's choice"], ...presets]))),
    !target.job && field("Ranks", select({ name: "allRanks", onchange: ({ target: { form, value } }) => form.peer && (form.peer.disabled = Boolean(value)) },
      [["", "This host only"], ["yes", "All ranks, on every host"]]), "All ranks of a distributed job get one diagnosis."),
    peers.size > 0 && field("Compare with", select({ name: "peer" }, [["", "No other host"], ...peers]), "A healthy host. It is asked at the same moment, and starts later if it is busy."),
    note("The program keeps running, a little slower while it is recorded."),
  ];
}

async function ask({ host, workload, gpu }) {
  const offers = await call("GET", "/capture-offers");
  const targets = offers.flatMap((offer) => offer.targets.map((target) => ({ offer, target })));
  const fits = ({ offer, target }) => (!host || offer.host === host) && (!workload || [target.workload, `slurm/${target.slurm_job}`].includes(workload)) &&
    (!gpu || !target.gpu_uuids.length || target.gpu_uuids.includes(gpu));
  const ready = targets.filter(({ offer, target }) => offer.connected && !target.obstacle), fitting = ready.filter(fits).slice(0, MAX_CHOICES);
  const choices = fitting.filter((each, at) => fitting.findIndex((other) => sameProgram(each, other)) === at);
  if (!choices.length) return explain(offers.filter((offer) => offer.host === host), targets.filter(fits));

  const rest = h(".stack", options(choices[0], ready));
  const names = choices.map(({ offer, target }, at) => [at, `${target.job ? `The job ${target.job}` : target.workload}${target.slurm_job ? ` (job ${target.slurm_job})` : ""} on ${offer.host}`]);
  const which = select({ name: "choice", onchange: () => fill(rest, options(choices[which.value], ready)) }, names);
  formDialog("Capture", [field("Program", which), rest], "Start", async ({ choice, seconds, preset: chosen, peer, allRanks }, dialog) => {
    const { offer, target } = choices[choice], [tool, preset] = chosen?.split(":") ?? [];
    const [capture] = await post("/captures", {
      host: offer.host, ...(target.job ? { job: target.job } : { workload: target.workload, slurm_job: target.slurm_job, gpu: target.gpu_uuids.length ? gpu : null }),
      seconds: seconds && Number(seconds), tool, preset, compare_with: peer,
      ...(allRanks && { all_ranks: true, host: null, gpu: null }),
    });
    if (dialog.open) go(to(["captures", capture.id]));
    else toast("The capture has been asked for. It is listed under Captures.");
  });
}

/** `subject()` gives any of {host, workload, gpu}, the GPU by its UUID. */
export const captureButton = (subject = () => ({})) => action("Capture", () => ask(subject()), { role: "operator", primary: true });
