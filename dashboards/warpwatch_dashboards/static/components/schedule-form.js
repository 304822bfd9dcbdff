// The dialog that adds a schedule or changes one, and what the collector warns of when it is saved.

import { call, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration } from "../core/format.js";
import { formDialog } from "./dialog.js";
import { field, select, toast } from "./widgets.js";

/**
 * @typedef {{name: string, every_s: number | null, cron: string | null, timezone: string,
 *   jitter_s: number | null, host: string | null, selector: Record<string, string>, workload: string | null,
 *   job: string | null, tool: string | null, preset: string | null, seconds: number | null,
 *   max_hosts: number | null, warnings: string[]}} Schedule
 * @typedef {Record<string, string | null>} Values
 * @typedef {{refresh: () => Promise<unknown>}} Page
 */

const PERIODS_S = [86400, 6 * 3600, 3600, 7 * 86400];
const TOOLS = [["", "The host's choice"], "watch", "probe", "nsys", "ncu"];

/** @param {Record<string, string>} selector */
export const labelsOf = (selector) =>
  Object.entries(selector)
    .map((pair) => pair.join("="))
    .join(", ");

/** @param {string} labels which commas or spaces separate. A space before no `=` is part of a value. */
function selectorOf(labels) {
  const parts = labels.replace(/\s*=\s*/g, "=").split(/\s*,\s*|\s+(?=[^\s,]+=)/);
  return Object.fromEntries(
    parts.filter(Boolean).map((label) => {
      const pair = label.match(/^([^=]+)=(.+)$/);
      if (!pair) throw new Error(`Give each label as NAME=VALUE, not as "${label}".`);
      return pair.slice(1);
    }),
  );
}

/**
 * @param {Values} values
 * @returns {Record<string, unknown>}
 */
function settingsOf(values) {
  const text = (/** @type {string} */ name) => values[name]?.trim() || null;
  const amount = (/** @type {string} */ name) => (text(name) === null ? null : Number(values[name]));
  return {
    ...Object.fromEntries(
      ["host", "workload", "job", "tool", "preset", "cron"].map((key) => [key, text(key)]),
    ),
    ...Object.fromEntries(["seconds", "max_hosts", "jitter_s"].map((key) => [key, amount(key)])),
    every_s: text("cron") ? null : amount("every_s"),
    timezone: text("timezone") ?? "UTC",
    selector: selectorOf(text("labels") ?? ""),
  };
}

/** @param {Partial<Schedule>} schedule */
function fields(schedule) {
  /** @type {(name: keyof Schedule, placeholder: string, more?: object) => HTMLElement} */
  const input = (name, placeholder, more) =>
    h("input", { name, placeholder, value: schedule[name], ...more });
  const numeric = { type: "number", step: "any", min: 0 };
  const periods = [...new Set([...PERIODS_S, schedule.every_s ?? PERIODS_S[0]])].map((s) => [s, duration(s)]);
  const every = select(
    { name: "every_s", disabled: Boolean(schedule.cron) },
    periods,
    `${schedule.every_s ?? ""}`,
  );
  const cron = input("cron", "0 3 * * *", {
    oninput: (/** @type {{target: HTMLInputElement}} */ { target }) => {
      every.disabled = Boolean(target.value.trim());
    },
  });
  const labels = h("input", {
    name: "labels",
    placeholder: "site=berlin",
    value: labelsOf(schedule.selector ?? {}),
  });
  const isAdvanced = [schedule.job, schedule.tool, schedule.preset, schedule.jitter_s].some(
    (each) => each != null,
  );
  return [
    h(
      ".pair",
      field(
        "Name",
        input("name", "", schedule.name ? { disabled: true, class: "muted" } : { required: true }),
      ),
      field("Workload", input("workload", "Any")),
      field("Host", input("host", "Any")),
      field("Labels", labels),
      field("Every", every),
      field("Or by cron", cron),
      field("Seconds", input("seconds", "The host's choice", numeric)),
      field("Hosts each time", input("max_hosts", "All that match", { type: "number", min: 1 })),
    ),
    h(
      "details",
      { open: isAdvanced },
      h("summary", `More settings. Cron runs in ${schedule.timezone}.`),
      h(
        ".pair",
        { style: { marginTop: "8px" } },
        field("Tool", select({ name: "tool" }, TOOLS, schedule.tool ?? "")),
        field("Preset", input("preset", "The tool's first")),
        field("Job", input("job", "None"), "Of the host's policy, in place of a workload."),
        field(
          "Jitter (s)",
          input("jitter_s", "A tenth of the period", numeric),
          "A run is spread over this long.",
        ),
        field("Time zone", input("timezone", "UTC")),
      ),
    ),
  ];
}

/**
 * @param {Page} page
 * @param {Schedule} schedule
 */
async function saved(page, { name, warnings }) {
  await page.refresh();
  if (warnings.length) toast(`${name} is saved, but check it. ${warnings.join(" ")}`);
}

/** @param {Page} page */
export function addSchedule(page) {
  const { timeZone: timezone } = Intl.DateTimeFormat().resolvedOptions();
  formDialog("New schedule", fields({ timezone }), "Add", async (/** @type {Values} */ values) =>
    saved(page, await post("/schedules", { name: values.name, ...settingsOf(values) })),
  );
}

/**
 * Only the changed fields are sent, so that another person's changes to the rest stay.
 * @param {Page} page
 * @param {Schedule} schedule
 */
export function editSchedule(page, schedule) {
  formDialog(`Edit ${schedule.name}`, fields(schedule), "Save", async (/** @type {Values} */ values) => {
    // Untouched labels are not parsed, because a value may hold a comma.
    const settings =
      (values.labels ?? "") === labelsOf(schedule.selector)
        ? { ...settingsOf({ ...values, labels: null }), selector: schedule.selector }
        : settingsOf(values);
    const changed = Object.entries(settings).filter(
      ([name, value]) => value !== schedule[/** @type {keyof Schedule} */ (name)],
    );
    const body = Object.fromEntries(changed);
    await saved(page, await call("PATCH", path`/schedules/${schedule.name}`, { body }));
  });
}
