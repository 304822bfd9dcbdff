// What a capture is, and how it turned out. This mirrors `Capture` in warpwatch_proto/api/captures.py.

import { duration } from "./format.js";
import { nameOf } from "./names.js";

/**
 * @typedef {{id: string, group: string, kind: string | null, host: string | null, all_ranks: boolean,
 *   downloadable: boolean, outcome: string | null, problem: string | null, verdict: string | null,
 *   busy_fraction: number | null, state: string, message: string | null, created: string,
 *   window_start: string | null}} Capture
 */

const SAME_MOMENT_S = 2; // Hosts that are asked together start within this time.
export const TRACE_KINDS = ["trace", "job"];
// An ncu or trtexec result has no outcome and no busy fraction, so only its verdict tells this.
const NO_WORK_VERDICT = /^No GPU work|timed no inference/;
// The cause of a hang is "straggler" too, and a capture has no evidence to tell them apart by.
const HANG_VERDICT = /^[^`]* makes? the job hang /;

/** @param {{kind: string | null}} captureOrReport */
export const isTrace = ({ kind }) => TRACE_KINDS.includes(kind ?? "");

/** @param {Capture} capture */
export const isWholeJob = ({ all_ranks: allRanks, host }) => allRanks && !host;

/** @param {Capture} capture whose window is by its host's clock, which may never have been set */
export const takenAt = ({ created, window_start: start }) =>
  start && Date.parse(start) > Date.parse(created) ? start : created;

/** @type {(first: Capture, second: Capture) => string | null} */
export function timeApart({ window_start: first }, { window_start: second }) {
  if (!first || !second) return null;
  const seconds = Math.abs(Date.parse(first) - Date.parse(second)) / 1000;
  return `The two were taken ${seconds < SAME_MOMENT_S ? "at the same moment" : `${duration(seconds)} apart`}.`;
}

/** @param {Capture} capture which is done */
function outcomeOf(capture) {
  if (capture.outcome) return capture.outcome;
  if (capture.problem) return "problem";
  const didWork = isTrace(capture) ? capture.busy_fraction : !NO_WORK_VERDICT.test(capture.verdict ?? "");
  return didWork ? "healthy" : "no_gpu_work";
}

/** @param {Capture} capture which is done */
export const isHealthy = (capture) => outcomeOf(capture) === "healthy";

/** @param {Capture} capture which is done */
export function resultOf(capture) {
  const hangs = capture.problem === "straggler" && HANG_VERDICT.test(capture.verdict ?? "");
  return nameOf(hangs ? "hang" : (capture.problem ?? outcomeOf(capture)));
}

/**
 * Unlike the collector, a person may also compare two ncu or two trtexec results.
 * @param {Capture} capture
 */
export function canBeBaseline(capture) {
  const isJudged = capture.state === "done" && ["problem", "healthy"].includes(outcomeOf(capture));
  return capture.downloadable && isJudged && (!isTrace(capture) || capture.busy_fraction !== null);
}
