// Hosts as a table, with their agents' health.

import { h } from "../core/dom.js";
import { UNKNOWN, number } from "../core/format.js";
import { controls, numeric, prose, table, text } from "./table.js";
import { badge, hostLink, sentence, when } from "./widgets.js";

export function stateOf({ revoked, stopped, online, last_seen: seen, problems }) {
  if (revoked) return ["Revoked", "plain"];
  if (!seen) return ["From a file", "plain"];
  if (stopped) return ["Stopped", "plain"];
  return !online ? ["Offline", "bad"] : problems.length ? ["Degraded", "warn"] : ["Online", "good"];
}

export const labelsOf = ({ labels }) => Object.entries(labels).map(([name, value]) => `${name}=${value}`).sort();

const FIRST = [text("Host", "name", (name) => hostLink(name)), text("State", (agent) => stateOf(agent)[0], (_, agent) => badge(...stateOf(agent)))];

export const hostTable = (agents) => table("hosts", [
  ...FIRST,
  prose("Labels", (agent) => labelsOf(agent).join(" "), (_, agent) => h(".actions", labelsOf(agent).map((label) => h("span.chip", label)))),
  text("Board", ({ facts }) => facts.board), text("Driver", ({ facts }) => facts.driver ?? facts.l4t), text("Last seen", "last_seen", when),
], agents, { limit: 50 });

/** An agent that went away without a last status has spooled or sent an unknown number since. */
const waiting = ({ online, stopped, replaying, spooled_samples: samples }) => (online || stopped || (replaying && !samples) ? samples : null);

/** Those in trouble come first, and the revoked ones last. */
export function healthTable(agents, buttons) {
  const trouble = (agent) => (agent.revoked ? -1 : 2 * ["bad", "warn"].includes(stateOf(agent)[1]) + (agent.lost_samples > 0));
  return table("agents", [
    ...FIRST, text("Last seen", "last_seen", when), text("Version", "version"),
    numeric("Samples waiting", waiting, number),
    numeric("Samples lost", "lost_samples", (lost) => (lost ? badge(number(lost), "warn") : "0")),
    numeric("Clock ahead", "clock_offset_s", (offset) => (offset === null ? UNKNOWN : `${number(offset || 0)} s`)),
    prose("Problems", ({ problems }) => problems.join(" ") || null, (words) => sentence(words) ?? UNKNOWN), controls(buttons),
  ], agents.toSorted((a, b) => trouble(b) - trouble(a)), { limit: 15 });
}
