import { get, getTenants } from "./api.js";
import { h } from "./dom.js";
import { formatCount } from "./format.js";
import { field, filterForm, select, timeInput } from "./forms.js";
import { pagedTable } from "./table.js";
import { code, empty, heading, muted, panel, time, twoLines } from "./widgets.js";

/** @typedef {import("./types.js").Reject} Reject */

const CODES = [
  "GATE_AUTH", "GATE_SIGNATURE", "GATE_RATE", "GATE_SIZE", "GATE_STRUCTURE", "GATE_SCHEMA_VERSION", "GATE_IDEMPOTENCY",
];

/** @param {Reject} reject */
function renderLocation({ pointer, line, column }) {
  if (pointer !== null) return pointer ? code(pointer) : "The whole body";
  return line === null ? null : `Line ${line}, column ${column}`;
}

/** @param {import("./types.js").PageContext} context */
export async function rejectsPage({ query }) {
  const { tenant, code: codeFilter, since, view } = query;
  const isGrouped = view !== "log";
  /** @type {import("./table.js").Column<Reject>[]} */
  const columns = [
    ["Count", (it) => h("strong", { class: "reject-count" }, formatCount(it.count)), "number"],
    ["Code", (it) => code(it.code)],
    ["Source", (it) => twoLines(it.tenant ?? muted("No tenant"), code(it.key_id ?? it.source_ip)), "wide"],
    ["Location and error", (it) => (renderLocation(it) ? twoLines(renderLocation(it), it.detail) : it.detail), "wide"],
    [isGrouped ? "Latest (UTC)" : "Time (UTC)", (it) => time(it.ts_utc)],
  ];
  const load = (/** @type {string | undefined} */ cursor) =>
    get("/rejects", { tenant, code: codeFilter, since, cursor, grouped: String(isGrouped) });
  const emptyState = empty("ok", tenant || codeFilter || since ? "No reject matches" : "No rejects",
    "Requests that the gate rejects appear here, with their source and the location of the error.");
  const [tenants, results] = await Promise.all([getTenants(), pagedTable(columns, load, emptyState)]);
  return [
    heading("Rejects", isGrouped
      ? "Rejected requests by code, source and location, most frequent first, 1,000 records at a time."
      : "Rejected requests, newest first. Identical errors in the same minute are one record."),
    panel(
      filterForm("/rejects", query,
        field("Tenant", select("tenant", [["", "Any"], ...tenants.map((it) => it.tenant)], tenant)),
        field("Code", select("code", [["", "Any"], ...CODES], codeFilter)),
        field("Since (UTC)", timeInput("since", since)),
        field("View", select("view", [["", "Grouped"], ["log", "Every record"]], view))),
      results),
  ];
}
