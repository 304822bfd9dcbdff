// Where the timeline's lanes lie, and which event of a lane the arrow keys land on.

import { AXIS, HEADING, ROW } from "./look.js";

const NEAR_PART = 0.02; // of the view

/**
 * @typedef {{group: string, start_ns: number[], end_ns: number[]}} Lane
 * @typedef {{device: number, thread: string | null}} Gap
 * @typedef {{start: number, end: number}} Span
 */

/**
 * @param {Lane} lane
 * @param {Gap} gap
 */
export const isOnGpu = ({ group }, { device }) => `${group} `.startsWith(`GPU ${device} `);

/**
 * Whether the lane belongs to the thread whose launch ended the gap.
 * @param {Lane} lane
 * @param {Gap | null} gap
 */
export const isLauncher = ({ group }, gap) => group.replace(/, process \d+$/, "") === gap?.thread;

/**
 * With a gap, its launching thread moves up to lie under its GPU's idle time, so that both are in view.
 * @param {Lane[]} lanes
 * @param {Gap | null} gap
 */
export function rowsOf(lanes, gap) {
  const lifted = lanes.filter((lane) => isLauncher(lane, gap));
  const others = lanes.filter((lane) => !isLauncher(lane, gap));
  const place = gap ? others.findIndex((lane) => isOnGpu(lane, gap)) + 1 : 0;
  let y = AXIS - ROW;
  return others.toSpliced(place, 0, ...lifted).map((lane, at, ordered) => {
    const opens = lane.group !== ordered[at - 1]?.group;
    y += ROW + (opens ? HEADING : 0);
    return { lane, opens, y };
  });
}

/**
 * The event that overlaps the anchor most, or else the nearest, or else the later. -1 if none is near.
 * @param {Lane} lane
 * @param {Span & {isDefault?: boolean}} anchor if nobody chose it, any event in view will do
 * @param {Span} view
 */
export function nearestEvent({ start_ns: starts, end_ns: ends }, anchor, view) {
  let best = -1;
  let most = anchor.isDefault ? -Infinity : -NEAR_PART * (view.end - view.start);
  for (let at = 0; at < starts.length && starts[at] < view.end; at++) {
    const overlap = Math.min(ends[at], anchor.end) - Math.max(starts[at], anchor.start);
    if (ends[at] > view.start && overlap >= most) [best, most] = [at, overlap];
  }
  return best;
}
