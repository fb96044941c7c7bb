// The operator's changes. A target can contain tenant input, so it is rendered only as text.

import { get } from "./api.js";
import { field, filterForm, timeInput } from "./forms.js";
import { pagedTable } from "./table.js";
import { code, empty, heading, panel, time } from "./widgets.js";

/** @type {import("./table.js").Column<import("./types.js").AuditRecord>[]} */
const COLUMNS = [
  ["Time (UTC)", (it) => time(it.ts_utc)],
  ["Action", (it) => code(it.action)],
  ["Target", (it) => (it.target ? code(it.target) : null), "wide"],
  ["Source IP", (it) => it.source_ip && code(it.source_ip)],
];

/** @param {import("./types.js").PageContext} context */
export async function auditLogPage({ query }) {
  const { since, until } = query;
  const emptyState = since || until
    ? empty("audit-log", "No audit record matches", "Widen the time range, or clear it.")
    : empty("audit-log", "No audit records yet", "Each change made through the operator API appears here.");
  return [
    heading("Audit log", "Operator changes, newest first. Dry runs and rejected requests are not recorded."),
    panel(
      filterForm("/audit-log", query,
        field("Since (UTC)", timeInput("since", since)),
        field("Until (UTC)", timeInput("until", until))),
      await pagedTable(COLUMNS, (cursor) => get("/audit-log", { since, until, cursor, limit: 50 }), emptyState)),
  ];
}
