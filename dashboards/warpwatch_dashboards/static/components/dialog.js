// Modal dialogs, on the browser's own element: it traps the focus and closes on Escape.

import { fill, h } from "../core/dom.js";
import { placeOf } from "../core/focus.js";
import { toast } from "./widgets.js";

let restoreFocus;

export function dialog(title, content) {
  // A dialog that follows another returns to where the first was opened.
  if (!document.querySelector("dialog")) restoreFocus = placeOf(document.activeElement);
  const closing = new AbortController();
  const onclose = () => {
    closing.abort();
    node.remove();
    // The browser returns to the control that opened the dialog, unless the page has been redrawn since.
    if (document.activeElement === document.body) restoreFocus();
  };
  const node = h("dialog", { "aria-label": title, onclose }, h("h2", title), content);
  addEventListener("hashchange", () => node.close(), { signal: closing.signal });
  document.body.append(node);
  node.showModal();
  return node;
}

export function notice(title, ...content) {
  const node = dialog(title, h(".stack", content, h(".actions", h("button", { onclick: () => node.close() }, "Close"))));
}

/** `submit` gets the fields by name, an empty one as null, and the dialog, which the person may close meanwhile.
 * The dialog stays, with the error, if it throws. */
export function formDialog(title, fields, verb, submit) {
  const problem = h(".problem", { role: "alert" }), button = h("button.primary", verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (button.ariaBusy) return;
    const values = Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, value || null]));
    button.ariaBusy = "true"; // A disabled button would lose the focus.
    cancel.disabled = true; // What has been sent cannot be taken back.
    try {
      await submit(values, node);
      node.close();
    } catch (error) {
      if (node.open) fill(problem, error.message);
      else toast(error.message);
    }
    cancel.disabled = false;
    button.ariaBusy = null;
  };
  const cancel = h("button", { type: "button", onclick: () => node.close() }, "Cancel");
  const node = dialog(title, h("form.stack", { onsubmit }, fields, problem, h(".actions", cancel, button)));
}
