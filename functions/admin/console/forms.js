// Form fields, and forms that display submission errors.

import { h, setChildren } from "./dom.js";
import { getErrorMessage } from "./format.js";
import { navigate } from "./navigation.js";
import { actions, banner, linkButton } from "./widgets.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {Record<string, string>} Values */

let fieldCount = 0;

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Child} [hint]
 */
export function field(label, control, hint) {
  control.id = `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h("div", { class: "field" },
    h("label", { for: control.id }, label), control, hint && h("small", { id: `${control.id}-hint` }, hint));
}

/** @type {(name: string, attributes?: import("./dom.js").Attributes) => HTMLInputElement} */
export const input = (name, attributes) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** @type {(name: string, label: string, checked?: boolean) => HTMLElement} */
export const checkbox = (name, label, checked = false) =>
  h("label", { class: "checkbox" }, h("input", { type: "checkbox", name, checked }), label);

/**
 * Each choice is a value or a `[value, label]` pair. If `selectedValue` is not in `choices`, it is added, so that a
 * filter from the URL is always visible.
 * @param {string} name
 * @param {(string | string[])[]} choices
 * @param {string} [selectedValue]
 */
export function select(name, choices, selectedValue) {
  const pairs = choices.map((choice) => (typeof choice === "string" ? [choice, choice] : choice));
  if (selectedValue && !pairs.some(([value]) => value === selectedValue)) pairs.push([selectedValue, selectedValue]);
  return h("select", { name },
    pairs.map(([value, label]) => h("option", { value, selected: value === selectedValue }, label)));
}

/** @type {(name: string, at?: string) => HTMLInputElement} */
export const timeInput = (name, at) => input(name, { type: "datetime-local", value: at?.slice(0, 16) });

/** @type {(...children: Child[]) => HTMLElement} */
export const row = (...children) => h("div", { class: "row" }, children);

/**
 * Omits empty fields, and parses times as UTC.
 * @param {HTMLFormElement} element
 */
function readFormValues(element) {
  /** @type {Values} */
  const values = {};
  new FormData(element).forEach((value, name) => {
    const [text, control] = [String(value).trim(), element.elements.namedItem(name)];
    const isTime = control instanceof HTMLInputElement && control.type === "datetime-local";
    if (text) values[name] = isTime ? new Date(`${text}Z`).toISOString() : text;
  });
  return values;
}

/** @type {(text: string, kind?: string) => HTMLElement} */
export const submitButton = (text, kind = "primary") => h("button", { class: `button ${kind}` }, text);

/** @type {(content: Child, buttons: Child, submit: (values: Values) => Promise<unknown>) => HTMLFormElement} */
export function form(content, buttons, submit) {
  const errorContainer = h("div", { role: "alert" });
  const element = h("form", { class: "form" }, content, errorContainer, actions(buttons));
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    // Disabling the button would remove keyboard focus, so `aria-busy` prevents a duplicate submission.
    if (element.hasAttribute("aria-busy")) return;
    element.setAttribute("aria-busy", "true");
    setChildren(errorContainer);
    await submit(readFormValues(element))
      .catch((error) => setChildren(errorContainer, banner("error", getErrorMessage(error))));
    element.removeAttribute("aria-busy");
  });
  return element;
}

/**
 * Filters are stored in the URL, so that a search can be shared.
 * @type {(path: string, query: Values, ...content: Child[]) => HTMLElement}
 */
export function filterForm(path, query, ...content) {
  const buttons = [submitButton("Search", ""), Object.keys(query).length > 0 && linkButton("Clear", path, "subtle")];
  const element = form(content, buttons, async (values) => navigate(path, values));
  element.className = "filters";
  return element;
}
