// Signs in, and shows the view that the address names.

import { shell } from "./components/shell.js";
import { empty } from "./components/widgets.js";
import { call } from "./core/api.js";
import { firstSession, openSession } from "./core/arrival.js";
import { fill, h, refill } from "./core/dom.js";
import { KINDS } from "./core/names.js";
import { reloadAfterOutage } from "./core/outage.js";
import { Page } from "./core/page.js";
import { current } from "./core/route.js";
import { session } from "./core/session.js";
import "./pages/fleet.js"; // most visits start there, so its modules load while the session is checked
import { signIn } from "./pages/sign-in.js";

// The first segment of an address: the page that lists, and the page that shows one.
const PAGES = new Map(Object.entries({
  "": ["fleet"], hosts: ["hosts", "host"], workloads: ["workloads", "workload"], incidents: ["incidents", "incident"],
  captures: ["captures", "capture"], compare: [null, "compare"], schedules: ["schedules"], query: ["query"], settings: ["settings"],
}));
const PATIENCE_MS = 500; // for how long the old view stays while the new one loads

let page, frame, shownPath;

async function view([section = "", id], page) {
  const name = PAGES.get(section)?.[id === undefined ? 0 : 1];
  if (!name) return empty("There is no such page", h("a", { href: "#/" }, "Go to the fleet"));
  if (!KINDS.size) for (const entry of Object.entries(await page.get("/incident-kinds").catch(() => ({})))) KINDS.set(...entry);
  try {
    return (await import(`./pages/${name}.js`)).default(page, id);
  } catch (error) {
    console.error(error);
    reloadAfterOutage(page.signal);
    return empty("This page could not be loaded", "Check that the collector is running, and reload.");
  }
}

async function show() {
  page?.leave();
  if (location.hash.startsWith("#token=")) return start(openSession());
  if (!session.caller) return;
  const { segments, params } = current(), mine = (page = new Page(params));
  const { main } = frame, isNew = shownPath !== segments.join("/");
  main.ariaBusy = "true";
  const content = await view(segments, mine), loaded = mine.loaded();
  await Promise.race([loaded, new Promise((resolve) => setTimeout(resolve, shownPath === undefined ? 0 : PATIENCE_MS))]);
  if (mine.signal.aborted) return;
  frame.update(segments[0] ?? "");
  document.title = [mine.title, session.demo ? "warpwatch demo" : "warpwatch"].filter(Boolean).join(" · ");
  (isNew ? fill : refill)(main, content);
  if (isNew && shownPath !== undefined) {
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  }
  shownPath = segments.join("/");
  await loaded;
  if (!mine.signal.aborted) main.ariaBusy = "false";
}

function enter(now, problem) {
  Object.assign(session, now);
  page?.leave();
  frame?.close();
  frame = shownPath = undefined;
  if (!session.caller) return fill(document.body, signIn(enter, problem));
  frame = shell(async () => enter(await call("DELETE", "/session")));
  fill(document.body, frame.nodes);
  show();
}

async function start(opening) {
  let problem;
  const failed = (error) => void (problem = error.message);
  const now = (await opening.catch(failed)) ?? (await call("GET", "/session").catch(failed));
  enter({ ...now, ...(problem && { caller: null }) }, problem);
}

addEventListener("hashchange", show);
addEventListener("signedout", ({ detail }) => session.caller && enter({ caller: null }, detail));
document.addEventListener("visibilitychange", () => document.hidden || page?.signal.aborted || page?.refresh());
start(firstSession);
