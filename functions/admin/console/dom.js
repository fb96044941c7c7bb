// All elements are created here. A string child always becomes a text node, so tenant input is never parsed as HTML.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Children} Child */
/** @typedef {{[index: number]: Child, length: number, flat: unknown}} Children */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/** @type {(child: Child) => (Node | string)[]} */
function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  if (child === null || child === undefined || child === false) return [];
  return [child instanceof Node ? child : String(child)];
}

/** @type {<E extends Element>(element: E, attributes: Attributes, children: Child) => E} */
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.replace(/^on/, ""), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, String(value));
  }
  return setChildren(element, children);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes A function is a listener: `{onclick: save}`.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

/** @type {(tag: keyof SVGElementTagNameMap, attributes: Attributes, ...children: Child[]) => SVGElement} */
export function svg(tag, attributes, ...children) {
  return initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @type {<E extends Element>(element: E, ...children: Child[]) => E} */
export function setChildren(element, ...children) {
  element.replaceChildren(...toNodes(children));
  return element;
}

/** @type {(element: Element) => string} */
const getFocusKey = (element) =>
  element.closest("[data-key]")?.getAttribute("data-key") + (element.getAttribute("href") ?? element.tagName) +
  (element.tagName === "BUTTON" ? element.textContent : "");

/**
 * Like `setChildren`, but preserves keyboard focus and the open state of each `details` element.
 * @type {(element: Element, ...children: Child[]) => void}
 */
export function refreshChildren(element, ...children) {
  const openStates = new Map([...element.querySelectorAll("details")].map((it) => [it.dataset.key, it.open]));
  const active = document.activeElement;
  const focusKey = active && element.contains(active) && getFocusKey(active);
  setChildren(element, children);
  for (const details of element.querySelectorAll("details")) {
    details.open = openStates.get(details.dataset.key) ?? details.open;
  }
  const focusTarget = [...element.querySelectorAll("a, button, summary, pre")]
    .find((it) => getFocusKey(it) === focusKey);
  if (focusTarget instanceof HTMLElement) focusTarget.focus({ preventScroll: true });
}
