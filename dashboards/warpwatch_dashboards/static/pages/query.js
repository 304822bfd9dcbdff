// Read-only SQL, for admins. A link fills the editor, and its reader decides whether to run it.

import { resultChart } from "../components/result-chart.js";
import { EXAMPLES } from "../components/sql-examples.js";
import { action, card, empty, heading, note } from "../components/widgets.js";
import { call } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { count, milliseconds } from "../core/format.js";
import { here } from "../core/route.js";
import { may, needs, session } from "../core/session.js";
import { columnsOf } from "../query/columns.js";
import { resultTable } from "../query/result-table.js";

let draft;

function results(result, tookMs) {
  const { rows } = result, columns = columnsOf(result);
  return [resultChart(columns, rows), card([count(rows.length, "row"), milliseconds(tookMs)], rows.length ? resultTable(columns, rows) : empty("The query gave no rows"))];
}

export default function query(page) {
  page.title = "Query";
  if (!may("admin")) return [heading("Query"), card("Read-only SQL", empty("Admins only", needs("admin")))];
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && button.click();
  const author = session.caller.id;
  let linked = page.params.sql;
  const drafted = draft?.author === author && [undefined, draft.linked].includes(linked) ? draft.sql : null;
  const editor = h("textarea", { rows: 8, spellcheck: "false", "aria-label": "SQL", onkeydown, oninput: () => markEdits() }, drafted ?? linked ?? Object.values(EXAMPLES)[0]);
  const output = h(".stack", { "aria-live": "polite" });
  const edited = Object.assign(note("The query has been edited since it was run. What follows is for the earlier text."), { hidden: true });
  let asked, running;
  const markEdits = () => (edited.hidden = asked === undefined || asked.trim() === editor.value.trim());
  const answer = async (sql, { signal }) => {
    const began = performance.now();
    try {
      const result = await call("POST", "/query", { body: { sql, as_text: true }, signal });
      if (!signal.aborted) fill(output, results(result, performance.now() - began));
    } catch (error) {
      if (!signal.aborted) fill(output, h(".problem", error.message));
    }
    if (!signal.aborted) running = null;
  };
  const run = () => {
    if (running && asked === editor.value) return;
    running?.abort();
    [asked, running] = [editor.value, new AbortController()];
    history.replaceState(null, "", here({ sql: (linked = asked) }));
    markEdits();
    fill(output, h(".loading", "Running…"));
    answer(asked, running);
  };
  page.signal.addEventListener("abort", () => {
    running?.abort();
    draft = { author, linked: linked ?? (drafted === null ? undefined : draft.linked), sql: editor.value };
  });
  const button = action("Run", run, { primary: true });
  const examples = Object.entries(EXAMPLES).map(([name, sql]) => action(name, () => ((editor.value = sql), run())));
  return [
    heading("Query", "One read-only ClickHouse SELECT, within limits on time, memory and rows."),
    card(["SQL", examples], editor, h(".actions", button, h("small", "or Ctrl+Enter"))), edited, output,
  ];
}
