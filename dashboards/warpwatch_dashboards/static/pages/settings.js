// Adding hosts, the agents' health, and tokens.

import { healthTable } from "../components/agent-list.js";
import { formDialog, notice } from "../components/dialog.js";
import { controls, table, text } from "../components/table.js";
import { action, badge, card, copyable, empty, facts, field, heading, note, select, when } from "../components/widgets.js";
import { path, post } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { UNKNOWN, count, duration, number } from "../core/format.js";
import { may, needs, session } from "../core/session.js";

const ADMIN = { role: "admin" }, LIVES_S = [30 * 86400, 86400, 365 * 86400];
const ROLES = [["viewer", "Viewer: reads"], ["operator", "Operator: also captures and handles incidents"], ["admin", "Admin: also SQL, tokens and hosts"], ["agent", "Agent: enrols hosts"]];

const stateOf = ({ revoked, expires }) => (revoked ? "Revoked" : Date.parse(expires) < Date.now() ? "Expired" : "Valid");

function addHost(page) {
  const line = h(".stack", h("p", "Make a line to paste on the host, as root. It installs the agent and enrols it."));
  let isOffered = () => false;
  const loadTokens = async () => {
    const all = await page.get("/tokens"), token = all.find(isOffered);
    if (token && stateOf(token) !== "Valid") fill(line, note("The line no longer works: its token ", h("b", token.name), ` is ${stateOf(token).toLowerCase()}. Make a new line.`));
    return all;
  };
  const purpose = h("input", { maxlength: 100, "aria-label": "What the line is for", placeholder: "What it is for (optional)" });
  const make = async () => {
    const { command, expires, warnings, token_name: name } = await post("/install-command", { name: purpose.value || null });
    purpose.value = "";
    isOffered = (token) => token.name === name && Date.parse(token.expires) === Date.parse(expires);
    fill(line, warnings.map((warning) => h(".problem", warning)), copyable(command), note("Paste it on each host, as root. It holds the token ", h("b", name), ", which expires ", when(expires), "."));
    await page.refresh();
  };
  return [card("Add a host", line, h(".actions", may("admin") && purpose, action("Make the line", make, { ...ADMIN, primary: true }))), loadTokens];
}

const collector = ({ version, grpc, retention }) => card("Collector", facts([
  ["Version", version], ["Agents connect to", grpc],
  ["Samples are kept", `${retention.raw_days} days raw, ${retention.minute_days} by the minute, ${retention.hour_days} by the hour`],
  ["Signed in as", `${session.caller.name} (${session.caller.role})`],
]));

const revoke = (page, name, effect, route) =>
  action("Revoke", () => formDialog(`Revoke ${name}?`, effect.map((words) => h("p", words)), "Revoke", () => post(route).then(page.refresh)), ADMIN);

const HOST_EFFECT = [
  "Its agent is shut out at once. Its history stays.",
  ["To enrol it again, remove its ", h("code", "identity.json"), ", and use an install line or a token made after this. If you no longer trust the host, also revoke the token that it joined with, which can still enrol new hosts until it expires."],
];

function agents(page, all) {
  const enrolled = all.filter(({ last_seen: seen }) => seen), lost = enrolled.reduce((sum, agent) => sum + agent.lost_samples, 0);
  const buttons = ({ name, revoked }) => !revoked && revoke(page, name, HOST_EFFECT, path`/hosts/${name}/revoke`);
  const expected = enrolled.filter(({ revoked }) => !revoked), revoked = enrolled.length - expected.length;
  const summary = [`${number(expected.filter(({ online }) => online).length)} of ${number(expected.length)} online`, revoked && `${number(revoked)} revoked`, `${count(lost, "sample")} lost`];
  return card(["Agents", summary.filter(Boolean).join(" · ")],
    enrolled.length ? healthTable(enrolled, buttons) : empty("No agent has connected yet", "Add a host above."));
}

function newToken(page) {
  formDialog("New token", [
    field("Name", h("input", { name: "name", required: true, maxlength: 100 }), "Who or what it is for, as the audit log will show it."),
    field("Role", select({ name: "role" }, ROLES)),
    field("Expires after", select({ name: "life" }, [...LIVES_S.map((seconds) => [seconds, duration(seconds)]), ["", "Never (an agent's: a day)"]], String(LIVES_S[0]))),
  ], "Create", async ({ name, role, life }) => {
    const made = await post("/tokens", { name, role, ttl_s: life && Number(life) });
    await page.refresh();
    notice(`The token for ${made.name}`, copyable(made.secret), note("Copy it now. It is not shown again."));
  });
}

function tokenEffect({ id, role }) {
  if (role === "agent") return ["No more hosts can join with it.", "Hosts that have already joined keep reporting. To shut one out, revoke it under Agents."];
  return [id === session.caller.id ? "You are signed in with it, and will be signed out." : "Whoever uses it is shut out at once."];
}

function tokens(page, all) {
  const nameOf = ({ id, name }) => name.trim() || id; // Earlier releases took a name of spaces.
  return table("tokens", [
    text("Name", nameOf), text("Role", "role"), text("State", stateOf, (state) => badge(state, state === "Valid" ? "good" : "plain")),
    text("Created", "created", when), text("Expires", ({ revoked, expires }) => (revoked ? null : expires), (time, { revoked }) => (time ? when(time) : revoked ? UNKNOWN : "Never")),
    controls((token) => stateOf(token) === "Valid" && revoke(page, nameOf(token), tokenEffect(token), path`/tokens/${token.id}/revoke`)),
  ], all.toReversed(), { limit: 15 });
}

export default function settings(page) {
  page.title = "Settings";
  const [hostCard, loadTokens] = addHost(page);
  return [
    heading("Settings"),
    h(".columns", hostCard, page.once(() => page.get("/info"), collector)),
    page.live(() => page.get("/views/agents"), (all) => agents(page, all)),
    card(["Tokens", action("New token", () => newToken(page), ADMIN)],
      may("admin") ? page.live(loadTokens, (all) => tokens(page, all), 30) : empty("Admins only", needs("admin"))),
  ];
}
