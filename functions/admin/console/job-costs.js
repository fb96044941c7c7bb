// A job's cost rows.

import { get } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatUsd } from "./format.js";
import { pagedTable } from "./table.js";
import { badge, card, muted, padded, twoLines } from "./widgets.js";

/** @type {import("./table.js").Column<import("./types.js").CostRow>[]} */
const COLUMNS = [
  ["Step", (it) => it.unit_id],
  ["Model", (it) => h("div", { title: `${it.provider}, prices of ${it.pricing_ref}` },
    twoLines(it.model, it.request_id))],
  ["Response model", (it) => (it.response_model || it.service_tier) &&
    twoLines(it.response_model, it.service_tier && `${it.service_tier} tier`)],
  ["Outcome", (it) => badge(it.outcome)],
  ["Input", (it) => formatTokens(it.input_tokens), "number"],
  ["Cache read", (it) => formatTokens(it.cache_read_tokens), "number"],
  ["Cache write", (it) => formatTokens(it.cache_write_tokens), "number"],
  ["Output", (it) => formatTokens(it.output_tokens), "number"],
  ["Cost", (it) => (it.cost_usd ? formatUsd(it.cost_usd) : renderUnknownCost(it.max_cost_usd)), "number"],
  ["Known so far", (it) => formatUsd(it.cumulative_after_usd), "number"],
];

/** @type {(value: number | null) => string | null} */
const formatTokens = (value) => (value === null ? null : formatCount(value));

/** @type {(maxCost: string | null | undefined) => HTMLElement} */
const renderUnknownCost = (maxCost) =>
  h("span", { class: "unknown-cost" }, maxCost ? `up to ${formatUsd(maxCost)}` : "unknown");

/** @param {import("./types.js").JobDetail} job */
export async function renderCosts(job) {
  const note = job.spend.unknown_calls > 0 && "An unknown call counts against the budget at its maximum cost.";
  const emptyState = padded(muted("No call to a model has been recorded."));
  const rows = await pagedTable(COLUMNS, (cursor) => get(`/jobs/${job.job_id}/ledger`, { cursor }), emptyState);
  return card("Cost rows", note, rows);
}
