// Modal dialogs, and toast messages.

import { h, setChildren } from "./dom.js";
import { form, submitButton } from "./forms.js";
import { button } from "./widgets.js";

/** @typedef {import("./dom.js").Child} Child */

const TOAST_MS = 6000;

/** A live region must be in the document before its text changes. */
export const toastContainer = h("div", { class: "toasts", role: "status" });

/** @param {string} text */
export function showToast(text) {
  const element = h("div", {}, text);
  setChildren(toastContainer, element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** @type {(title: string, content: (close: () => void) => Child) => void} */
export function openDialog(title, content) {
  const element = h("dialog", { "aria-label": title });
  element.addEventListener("close", () => element.remove());
  document.body.append(setChildren(element, h("h2", {}, title), content(() => element.close())));
  element.showModal();
}

/**
 * Opens a dialog that contains a form. If `submit` fails, the dialog stays open and shows the error.
 * @param {{title: string, action: string, isDangerous?: boolean}} options
 * @param {Child} content
 * @param {(values: import("./forms.js").Values) => Promise<unknown>} submit
 */
export function openFormDialog({ title, action, isDangerous }, content, submit) {
  openDialog(title, (close) => {
    const buttons = [button("Cancel", close), submitButton(action, isDangerous ? "danger" : "primary")];
    return form(content, buttons, (values) => submit(values).then(close));
  });
}
