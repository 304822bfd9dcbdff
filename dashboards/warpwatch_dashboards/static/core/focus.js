// Keeps the keyboard's place on a page whose controls are replaced whenever it is redrawn.

const CONTROLS = "a[href], button, input:not([hidden]), select, textarea, summary, [tabindex]:not(tr)";

/** @typedef {(scope: Element) => HTMLElement | undefined} Finder */

/** @type {(scope: Element, selector: string) => HTMLElement[]} */
const all = (scope, selector) => Array.from(scope.querySelectorAll(selector));

/** @param {Element} node */
function labelOf(node) {
  if (node instanceof HTMLTableRowElement) return node.cells[0]?.textContent;
  return node.getAttribute("name") ?? node.getAttribute("aria-label") ?? node.textContent;
}

/**
 * Finds `node` again by its label, and among several with that label by its position.
 * @type {(node: HTMLElement, scope: Element, selector: string) => Finder}
 */
function byLabel(node, scope, selector) {
  const label = labelOf(node);
  /** @param {Element} within */
  const alike = (within) => all(within, selector).filter((each) => labelOf(each) === label);
  const position = alike(scope).indexOf(node);
  return (within) => alike(within)[position];
}

/**
 * Finds the control with the same label, or else the one that has taken its position.
 * @type {(control: HTMLElement, scope: Element) => Finder}
 */
function controlFinder(control, scope) {
  const same = byLabel(control, scope, CONTROLS);
  const position = all(scope, CONTROLS).indexOf(control);
  return (within) => same(within) ?? all(within, CONTROLS)[position];
}

/**
 * In a table, the focus stays in its row, so that a second Enter does not act on another row.
 * @type {(focused: HTMLElement, scope: Element) => Finder}
 */
function finder(focused, scope) {
  const row = focused.closest("tr");
  if (!row || row.contains(scope)) return controlFinder(focused, scope);
  const sameRow = byLabel(row, scope, "tr");
  const inRow = controlFinder(focused, row);
  const position = all(scope, "tr").indexOf(row);
  return (within) => {
    const found = sameRow(within);
    return found
      ? (inRow(found) ?? found)
      : all(within, "tr")
          .slice(0, position + 1)
          .at(-1);
  };
}

/**
 * Returns a function that puts the focus back on `focused`, or on what is in its place by then.
 * @param {HTMLElement} focused
 */
export function placeOf(focused) {
  /** @type {{scope: HTMLElement, find: Finder}[]} */
  const around = [];
  for (let scope = focused.parentElement; scope; scope = scope.parentElement) {
    around.push({ scope, find: finder(focused, scope) });
  }
  return () => {
    const kept = around.find(({ scope }) => scope.isConnected);
    const target = focused.isConnected ? focused : (kept?.find(kept.scope) ?? kept?.scope);
    if (!target || target === document.body) return;
    if (target.tabIndex < 0) target.tabIndex = -1; // A row or a part takes the focus only with this attribute.
    target.focus({ preventScroll: true });
  };
}
