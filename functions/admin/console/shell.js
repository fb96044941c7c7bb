// The layout shared by all pages: navigation, the theme toggle and the sign-out button.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { toggleTheme } from "./theme.js";
import { button } from "./widgets.js";

/** @type {Record<string, [import("./icons.js").IconName, string][]>} */
const SECTIONS = {
  Activity: [["overview", "Overview"], ["jobs", "Jobs"], ["submit", "Submit a job"], ["rejects", "Rejects"]],
  Integrations: [["endpoints", "Endpoints"], ["exports", "Exports"], ["schedules", "Schedules"]],
  Access: [["tenants", "Tenants"], ["keys", "Keys"], ["audit-log", "Audit log"]],
};

export const brand = () =>
  h("div", { class: "brand" }, h("img", { src: "/admin/assets/logo.svg", alt: "", width: 28, height: 28 }), "Jobspine");

/** @param {() => unknown} signOut */
export function createShell(signOut) {
  const main = h("main", { tabindex: -1 });
  /** @type {(isOpen: boolean) => void} */
  const setMenuOpen = (isOpen) => menu.setAttribute("aria-expanded", String(isOpen));
  const menu = h("button", { class: "button subtle menu", "aria-label": "Menu", "aria-expanded": "false" },
    icon("menu"));
  menu.addEventListener("click", () => setMenuOpen(menu.getAttribute("aria-expanded") === "false"));

  const nav = h("nav", { "aria-label": "Pages", onclick: () => setMenuOpen(false) },
    Object.entries(SECTIONS).map(([title, pages]) => [
      h("p", {}, title),
      pages.map(([name, label]) => h("a", { href: name === "overview" ? "#/" : `#/${name}` }, icon(name), label)),
    ]),
    h("footer", {},
      h("button", { onclick: toggleTheme }, icon("theme"), "Switch theme"),
      h("button", { onclick: signOut }, icon("signOut"), "Sign out")));

  /** @param {string} path */
  function markCurrentLink(path) {
    for (const item of nav.querySelectorAll("a")) {
      item.setAttribute("aria-current", item.hash === `#/${path.split("/")[1]}` ? "page" : "false");
    }
  }

  const skipButton = button("Skip to content", () => main.focus(), "skip");
  const root = h("div", { class: "shell" }, skipButton, h("aside", {}, brand(), menu, nav), main);
  return { root, main, markCurrentLink };
}
