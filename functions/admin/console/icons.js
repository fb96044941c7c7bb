import { svg } from "./dom.js";

const CIRCLE = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";
const PATHS = {
  overview: "M4 4h6v9H4zM14 4h6v5h-6zM14 13h6v7h-6zM4 17h6v3H4z",
  jobs: "M9 6h11M9 12h11M9 18h11M4 6h1M4 12h1M4 18h1",
  submit: "M21 3 3 10l7 4 4 7zM21 3 10 14",
  rejects: `${CIRCLE}M5.7 5.7l12.6 12.6`,
  endpoints: "M9 3v5M15 3v5M6 8h12v4a6 6 0 0 1-12 0zM12 18v3",
  exports: "M12 4v11M7 10l5 5 5-5M4 16v4h16v-4",
  schedules: `${CIRCLE}M12 7v5l3 2`,
  tenants: "M5 21V4h10v17M15 10h4v11M3 21h18M9 8h2M9 12h2M9 16h2",
  keys: "M8 12a4 4 0 1 0 0 8 4 4 0 0 0 0-8M11 13l9-9M16 8l3 3",
  "audit-log": "M6 3h9l4 4v14H6zM14 3v5h5M9 13h7M9 17h5",
  ok: `${CIRCLE}M8 12.5l3 3 5-6`,
  alert: "M12 4 2.5 20h19zM12 10v4M12 17v.2",
  theme: `${CIRCLE}v18M12 8h8M12 12h9M12 16h8`,
  signOut: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  menu: "M4 7h16M4 12h16M4 17h16",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @type {(name: IconName) => SVGElement} */
export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
