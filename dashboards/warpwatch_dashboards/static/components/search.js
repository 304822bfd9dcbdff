// Jumps to a host or a workload by a part of its name, or to a Slurm job by its id.

import { call } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { fixedRange, to } from "../core/route.js";
import { dialog } from "./dialog.js";
import { note } from "./widgets.js";

const SHOWN = 10, TYPING_MS = 150, MARGIN_MS = 60_000, JOB_ID = /^(?:slurm\/)?(\d{1,10}(?:[_+]\d{1,10})?|s[0-9A-Z]{13})$/;

// Only a running job is known by the id that squeue shows for a task of an array, such as 120_7.
async function jobLinks(typed) {
  const offers = /[_+]/.test(typed) ? await call("GET", "/capture-offers") : [];
  const id = offers.flatMap(({ targets }) => targets).find((target) => target.slurm_listed_id === typed)?.slurm_job ?? typed;
  const [job] = await call("GET", "/views/slurm-jobs", { params: { id } });
  if (!job) return [];
  const end = Date.parse(job.end), range = fixedRange(Date.parse(job.start), Math.min(end + MARGIN_MS, Date.now()));
  const own = [to(["workloads", `slurm/${id}`], range), `Job ${typed}`, `${job.workload}, on ${job.gpus} GPU${job.gpus === 1 ? "" : "s"}`];
  return job.workload === `slurm/${id}` ? [own] : [own, [to(["workloads", job.workload]), job.workload, "all of its runs"]];
}

export async function search() {
  let places = null, jobs = [];
  const input = h("input", { type: "search", "aria-label": "Name", placeholder: "Host, workload or job id", oninput: () => look() });
  const results = h(".results", note("Loading…"));
  const list = () => {
    if (!places) return;
    const named = places.filter(([, name]) => name.toLowerCase().includes(input.value.trim().toLowerCase())).slice(0, SHOWN);
    const found = [...(jobs ?? []), ...named.map(([kind, name]) => [to([`${kind}s`, name]), name, kind])];
    const links = found.map(([href, name, kind]) => h("a", { href, onclick: () => node.close() }, name, h("small", kind)));
    fill(results, links.length ? links : note(jobs ? "Nothing has that in its name." : "Looking for that job…"));
  };
  const look = async () => {
    const typed = input.value, id = JOB_ID.exec(typed.trim())?.[1];
    jobs = id ? null : [];
    list();
    if (!id) return;
    await new Promise((resolve) => setTimeout(resolve, TYPING_MS));
    try {
      const found = typed === input.value && (await jobLinks(id));
      if (!found || typed !== input.value) return;
      jobs = found;
      list();
    } catch (error) {
      fill(results, h(".problem", error.message));
    }
  };
  const onkeydown = (event) => {
    const stops = [input, ...results.querySelectorAll("a")], at = stops.indexOf(document.activeElement);
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) stops[at + step]?.focus();
    else if (event.key === "Enter" && at === 0) stops[1]?.click();
    else return;
    event.preventDefault();
  };
  const node = dialog("Go to", h(".stack", { onkeydown }, input, results));
  try {
    const since = new Date(Date.now() - 7 * 864e5).toISOString();
    const [agents, facets] = await Promise.all([call("GET", "/views/agents"), call("GET", "/views/facets", { params: { since } })]);
    places = [...agents.map(({ name }) => ["host", name]), ...facets.workloads.map((name) => ["workload", name])];
    list();
  } catch (error) {
    fill(results, h(".problem", error.message));
  }
}
