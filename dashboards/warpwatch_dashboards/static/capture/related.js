// Links from a capture to those that were taken with it: its healthy peer, its job, or its job's hosts.

import { captureList, captureState, isOpen } from "../components/capture-list.js";
import { card, link, sentence } from "../components/widgets.js";
import { path } from "../core/api.js";
import { canBeBaseline, isHealthy, isWholeJob, timeApart } from "../core/captures.js";
import { h } from "../core/dom.js";

/**
 * @typedef {import("../core/captures.js").Capture} Capture
 * @typedef {{get: Function, live: Function}} Page
 */

const REFRESH_S = 3; // the other captures may still be under way, or be deleted

/**
 * @param {Capture} capture
 * @param {Capture | null} peer
 */
function comparison(capture, peer) {
  if (!peer) return h("p", "The capture of its peer was deleted.");
  const peersPage = link(["captures", peer.id], `The capture of its peer ${peer.host}`);
  if (isOpen(peer))
    return h("p", peersPage, ` is still ${peer.state}. They can be compared when it is done.`);
  if (peer.state !== "done") return h("p", peersPage, " has no result. ", sentence(peer.message));
  if (!capture.downloadable || !peer.downloadable)
    return h("p", peersPage, " is done, but a trace is no longer kept.");
  if (!canBeBaseline(peer)) return h("p", peersPage, " shows nothing to compare with: ", captureState(peer));
  const words = isHealthy(peer) ? "Compare with its healthy peer" : "Compare with its peer";
  return h(
    ".actions",
    link(["compare", capture.id], words, { baseline: peer.id }),
    !isHealthy(peer) && captureState(peer),
    h("small", timeApart(capture, peer)),
  );
}

/**
 * @param {Page} page
 * @param {Capture & {baseline: string}} capture
 */
export const peerLink = (page, capture) =>
  page.live(
    () =>
      page.get(path`/captures/${capture.baseline}`).catch((/** @type {{status?: number}} */ error) => {
        if (error.status !== 404) throw error;
        return null;
      }),
    (/** @type {Capture | null} */ peer) => comparison(capture, peer),
    (/** @type {Capture | null} */ peer) => (peer ? REFRESH_S : 0),
  );

/**
 * @param {Page} page
 * @param {Capture} capture
 * @param {(group: Capture[]) => unknown} draw
 */
const withGroup = (page, { group }, draw) =>
  page.live(() => page.get(path`/capture-groups/${group}`), draw, REFRESH_S);

/**
 * @param {Page} page
 * @param {Capture} capture
 */
export function jobLink(page, capture) {
  if (!capture.all_ranks || isWholeJob(capture)) return null;
  return withGroup(page, capture, (group) =>
    group
      .filter(isWholeJob)
      .map((job) =>
        h(
          ".actions",
          "This is one host's part of a job.",
          link(["captures", job.id], "Open the whole job"),
          captureState(job),
        ),
      ),
  );
}

/**
 * @param {Page} page
 * @param {Capture} capture
 */
export function hostsCard(page, capture) {
  if (!isWholeJob(capture)) return null;
  return withGroup(page, capture, (group) =>
    card(
      ["The hosts' captures", "Each has its own timeline, stacks and file"],
      captureList(
        group.filter(({ host }) => host),
        { limit: 16, help: "They were deleted. The job's diagnosis stays." },
      ),
    ),
  );
}
