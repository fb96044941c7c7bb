// Reusable UI components.

import { appendQuery } from "./api.js";
import { h } from "./dom.js";
import { formatTimestamp } from "./format.js";
import { icon } from "./icons.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {"success" | "error" | "warning" | "in-progress" | "neutral"} Tone */

/** @type {Record<string, Tone>} */
const TONES = {
  completed: "success", done: "success", ok: "success", delivered: "success", enabled: "success", active: "success",
  failed: "error", error: "error", exhausted: "error", refused: "error", disabled: "error", suspended: "error",
  rejected: "error",
  unknown: "warning", abandoned: "warning", stopping: "warning",
  running: "in-progress", open: "in-progress", pending: "in-progress",
};

/** @type {(text: string, tone?: Tone) => HTMLElement} */
export const badge = (text, tone = TONES[text] ?? "neutral") => h("span", { class: `badge ${tone}` }, text);

/** @type {(text: Child) => HTMLElement} */
export const code = (text) => h("code", {}, text);

/** @type {(text: Child) => HTMLElement} */
export const muted = (text) => h("span", { class: "muted" }, text);

/** @type {(first: Child, second: Child) => HTMLElement} */
export const twoLines = (first, second) => h("div", {}, first, second && h("div", { class: "sub" }, second));

/** @type {(at: string | null | undefined) => Child} */
export const time = (at) => at && h("time", { datetime: at, title: at }, formatTimestamp(at));

/** @type {(text: Child, path: string, query?: import("./api.js").Query) => HTMLElement} */
export const link = (text, path, query) => h("a", { href: `#${appendQuery(path, query)}` }, text);

/** @type {(id: string) => HTMLElement} */
export const jobLink = (id) => h("a", { href: `#/jobs/${id}`, class: "id", title: id }, id.slice(0, 14));

/** @type {(text: string, onclick: () => unknown, kind?: string) => HTMLButtonElement} */
export const button = (text, onclick, kind = "") =>
  h("button", { type: "button", class: `button ${kind}`, onclick }, text);

/** @type {(text: string, path: string, kind?: string) => HTMLElement} */
export const linkButton = (text, path, kind = "") => h("a", { class: `button ${kind}`, href: `#${path}` }, text);

/** @type {(...children: Child[]) => HTMLElement} */
export const actions = (...children) => h("div", { class: "actions" }, children);

/** @type {(title: Child, subtitle: Child, ...controls: Child[]) => HTMLElement} */
export const heading = (title, subtitle, ...controls) =>
  h("header", { class: "heading" }, h("div", {}, h("h1", {}, title), h("p", {}, subtitle)), actions(controls));

/** @type {(title: string, note: Child, ...children: Child[]) => HTMLElement} */
export const card = (title, note, ...children) =>
  h("section", { class: "card", "aria-label": title }, h("header", {}, h("h2", {}, title), muted(note)), children);

/** @type {(...children: Child[]) => HTMLElement} */
export const panel = (...children) => h("div", { class: "card" }, children);

/** @type {(...children: Child[]) => HTMLElement} */
export const padded = (...children) => h("div", { class: "padded" }, children);

/** @type {(name: import("./icons.js").IconName, title: string, hint: Child, action?: Child) => HTMLElement} */
export const empty = (name, title, hint, action) =>
  h("div", { class: "empty" }, icon(name), h("strong", {}, title), h("p", {}, hint), action);

/** @type {(tone: Tone, title: Child, ...children: Child[]) => HTMLElement} */
export const banner = (tone, title, ...children) =>
  h("div", { class: `notice ${tone}` },
    icon(tone === "success" ? "ok" : "alert"),
    h("div", {}, h("strong", {}, title), children));

/** @type {(label: string, value: Child, note: Child, tone?: Tone) => HTMLElement} */
export const stat = (label, value, note, tone = "neutral") =>
  h("div", { class: `stat ${tone}` }, h("span", {}, label), h("strong", {}, value), h("small", {}, note));

/**
 * Omits entries with no value.
 * @type {(entries: Record<string, Child>) => HTMLElement}
 */
export const propertyList = (entries) =>
  h("dl", { class: "properties" },
    Object.entries(entries).map(([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value))));

/**
 * The `pre` element can scroll, so it must be focusable with the keyboard.
 * @type {(label: string | null, text: string) => HTMLElement}
 */
export const textBlock = (label, text) =>
  h("figure", { class: "text" }, label && h("figcaption", {}, label), h("pre", { tabindex: 0 }, text));

/** @type {(title: string, open: boolean, ...children: Child[]) => HTMLElement} */
export const collapsible = (title, open, ...children) =>
  h("details", { class: "collapsible", "data-key": title, open }, h("summary", {}, title), padded(children));
