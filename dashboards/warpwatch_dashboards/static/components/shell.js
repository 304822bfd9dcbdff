// What surrounds every page: navigation, search, banners and messages.

import { call } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { reloadAfterOutage } from "../core/outage.js";
import { to } from "../core/route.js";
import { session } from "../core/session.js";
import { switchTheme } from "../core/theme.js";
import { acceptDrops } from "./upload.js";
import { action } from "./widgets.js";

const SECTIONS = ["", "incidents", "hosts", "workloads", "captures", "query", "settings"];
const PART_OF = { compare: "captures", schedules: "captures" };
const HEALTH_EVERY_MS = 30000;

export const logo = () => [h("img", { src: "/static/icon.svg", alt: "", width: 20, height: 20 }), "warpwatch"];
export const demoBanner = () => session.demo && h(".banner.demo", h("strong", "Demo"), "A simulated fleet, made from recordings of one GPU. Its history and incidents fill in over the first minute.");

export function shell(signOut) {
  const closing = new AbortController(), { signal } = closing;
  const main = h("main", { tabindex: -1 }), nav = h("nav.sections", { "aria-label": "Sections" }), health = h("div", { role: "alert" });
  const search = () => import("./search.js").then((module) => module.search(), () => reloadAfterOutage());
  const top = h("header.top", h("a.logo", { href: "#/" }, logo()), nav, h(".tools",
    h("button.find", { onclick: search, "aria-keyshortcuts": "/" }, "Search", h("kbd", { "aria-hidden": "true" }, "/")),
    h("button.quiet", { onclick: switchTheme, "aria-label": "Switch between light and dark", title: "Light or dark" }, h("span.half")),
    h("span.who", { title: session.caller.name }, session.caller.id.startsWith("sso-") && [h("bdi", session.caller.name), " · "], session.caller.role), action("Sign out", signOut)));

  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.closest("input, textarea, select, dialog")) return;
    event.preventDefault();
    search();
  }, { signal });
  acceptDrops(signal);

  const checkHealth = async () => {
    const info = await call("GET", "/info").catch(() => null); // each part of the page reports an outage itself
    fill(health, info?.problem && h(".banner.bad", h("strong", "The collector cannot store samples"), info.problem),
      ...(info?.warnings ?? []).map((text) => h(".banner.bad", h("strong", "The collector needs attention"), text)));
  };
  const timer = setInterval(checkHealth, HEALTH_EVERY_MS);
  checkHealth();

  return {
    main,
    nodes: [h("button.skip", { onclick: () => main.focus() }, "Skip to the content"), top, demoBanner(), health, main, h(".toasts", { role: "status" })],
    update: (section) => {
      fill(nav, SECTIONS.map((name) => h("a",
        { href: to([name]), "aria-current": name === (PART_OF[section] ?? section) && "page" }, name ? name[0].toUpperCase() + name.slice(1) : "Fleet")));
      nav.scrollLeft += (nav.querySelector("[aria-current]")?.getBoundingClientRect().right ?? 0) - nav.getBoundingClientRect().right + 1;
    },
    close: () => (closing.abort(), clearInterval(timer)),
  };
}
