// The report on a job: its ranks against its steps, each rank's account, and the collectives.

import { numeric, prose, table, text } from "../components/table.js";
import { badge, card, note, sentence } from "../components/widgets.js";
import { isWholeJob } from "../core/captures.js";
import { h } from "../core/dom.js";
import { count, milliseconds, number, share, UNKNOWN } from "../core/format.js";
import { nameOf } from "../core/names.js";
import { rankGrid } from "../timeline/rank-grid.js";
import { accountBar, allIdle, busyParts } from "./account-bar.js";
import { findings } from "./findings.js";
import trace from "./trace.js";

/**
 * @typedef {import("./account-bar.js").Gpu} Gpu
 * @typedef {{cause: string, severity: string, evidence: {hangs?: boolean, ranks: number[]}}} Finding
 * @typedef {import("../timeline/rank-grid.js").GridRank & {gpus: Gpu[], findings: Finding[], outcome: string,
 *   verdict: string} & Record<string, unknown>} Rank
 * @typedef {Omit<import("../timeline/rank-grid.js").GridJob, "ranks"> & {ranks: Rank[], gpus: Gpu[],
 *   findings: Finding[], collectives: object[], world_size: number | null, missing_ranks: number[]}} Job
 */

const MISSING_SHOWN = 32;
const COLLECTIVES = [
  text("Collective", "name"),
  numeric("Calls", "count", number),
  numeric("Waiting", "wait_ms", milliseconds),
  numeric("Transfer", "transfer_ms", milliseconds),
];

/** @param {Gpu} gpu */
const partsOf = (gpu) => [...busyParts(gpu), allIdle(gpu)];

/** @type {(hung: number[]) => (number: number, rank: Rank) => unknown} */
const rankCell =
  (hung) =>
  (rankNumber, { straggler }) => [
    rankNumber,
    straggler && [" ", badge(hung.includes(rankNumber) ? "Hang" : "Straggler", "bad")],
  ];

/** @type {(busy: number, rank: Rank) => unknown} */
const accountCell = (busy, { gpus: [gpu] }) =>
  gpu ? h(".meter", accountBar(partsOf(gpu)), h("span", share(busy))) : UNKNOWN;

/** @type {(verdict: string, rank: Rank) => unknown} */
function verdictCell(verdict, rank) {
  const problem = rank.findings.find(({ severity }) => severity === "problem");
  return h("details", h("summary", nameOf(problem?.cause ?? rank.outcome)), sentence(verdict));
}

/** @param {Gpu[]} gpus */
function accountLegend(gpus) {
  const parts = [...new Map(gpus.flatMap(partsOf).map((part) => [part.name, part])).values()];
  return h(
    ".legend",
    parts.map(({ name, colour, kind }) =>
      h("span", h(`span.patch.${kind}`, { style: { backgroundColor: colour } }), name),
    ),
  );
}

/** @param {Job} job */
function ranksCard({ ranks, gpus, world_size: worldSize, missing_ranks: missing, findings: found }) {
  const hung = found.flatMap(({ evidence }) => (evidence.hangs ? evidence.ranks : []));
  /** @param {{value: string}} column */
  const ifKnown = (column) => (ranks.some((rank) => rank[column.value] != null) ? [column] : []);
  const busy = (/** @type {Rank} */ rank) => rank.gpus[0]?.busy_fraction;
  const columns = [
    text("Rank", "rank", rankCell(hung)),
    ...ifKnown(text("Host", "host")),
    ...ifKnown(prose("Mostly in", "place")),
    ...(gpus.length ? [text("GPU busy", busy, accountCell)] : []),
    ...ifKnown(numeric("Late by", "late_ms", milliseconds)),
    ...ifKnown(numeric("Waiting", "wait_ms", milliseconds)),
    ...ifKnown(numeric("Transfer", "transfer_ms", milliseconds)),
    prose("Its own verdict", "verdict", verdictCell),
  ];
  const stragglersFirst = ranks.toSorted((a, b) => Number(b.straggler) - Number(a.straggler));
  const more = missing.length > MISSING_SHOWN ? ` and ${number(missing.length - MISSING_SHOWN)} more` : "";
  return card(
    ["Ranks", accountLegend(gpus)],
    missing.length > 0 &&
      note(
        badge(`${number(missing.length)} of ${count(worldSize, "rank")} missing`, "warn"),
        ` Not captured: rank ${missing.slice(0, MISSING_SHOWN).join(", ")}${more}.`,
      ),
    table("ranks", columns, stragglersFirst, { limit: 16 }),
  );
}

/**
 * @param {Job} report
 * @param {object} page
 * @param {import("../core/captures.js").Capture} capture
 */
export default function job(report, page, capture) {
  const { steps, collectives } = report;
  return [
    steps.length > 0
      ? [card("Ranks by step", rankGrid(report)), findings(report.findings), ranksCard(report)]
      : [ranksCard(report), findings(report.findings)],
    collectives.length > 0 &&
      card(["Collectives", "Means for one call on one rank"], table("collectives", COLLECTIVES, collectives)),
    !isWholeJob(capture) && trace({ ...report, findings: [] }, page, capture),
  ];
}
