// Every workload that ran in the range.

import { noSamples, pendingBanner, withCoverage } from "../components/coverage.js";
import { MEAN_COLUMNS } from "../components/mean-columns.js";
import { rangePicker } from "../components/range-picker.js";
import { numeric, table, text } from "../components/table.js";
import { card, heading, workloadLink } from "../components/widgets.js";
import { count, number } from "../core/format.js";

const COLUMNS = [
  text("Workload", "workload", workloadLink), numeric("GPUs", "gpus", number), numeric("Hosts", "hosts", number),
  text("Models", ({ models }) => models.join(", ") || null), ...MEAN_COLUMNS,
];

export default function workloads(page) {
  page.title = "Workloads";
  const list = ([rows, coverage]) => card([count(rows.length, "workload"), "Means for one GPU, over the range"],
    rows.length ? table("workloads", COLUMNS, rows, { limit: 50 }) : noSamples(coverage, coverage.sampled ? "The samples in this range name no workload" : "No samples in this range",
      "A workload appears once an agent sees one of its processes on a GPU, or an imported log names it."));
  const load = () => withCoverage(page, {}, () => page.get("/views/workloads", page.period), (rows) => !rows.length);
  return [heading("Workloads", null, rangePicker()), pendingBanner(page), page.live(load, list, 30)];
}
