// Tenants' webhook endpoints, and one endpoint's attempts. Endpoint URLs are tenant input, so they are never links.

import { ApiError, get, getAllPages, getTenants, postAllPages, send } from "./api.js";
import { openFormDialog, showToast } from "./dialog.js";
import { h } from "./dom.js";
import { DAY_MS, formatCount, formatDuration, pluralize } from "./format.js";
import { field, filterForm, select, timeInput } from "./forms.js";
import { navigate, reload } from "./navigation.js";
import { pagedTable } from "./table.js";
import {
  badge, banner, button, card, code, empty, heading, jobLink, link, padded, panel, propertyList, time, twoLines,
} from "./widgets.js";

/** @typedef {import("./types.js").Endpoint & {tenant: string}} Endpoint */

/** The API lists endpoints per tenant, so each page makes this many requests. */
const TENANTS_PER_PAGE = 10;

/** @type {(names: string[]) => HTMLElement} */
const chips = (names) => h("span", { class: "chips" }, names.map(code));

/** @type {(tenant: string) => Promise<Endpoint[]>} */
async function getEndpoints(tenant) {
  const endpoints = await getAllPages(`/tenants/${tenant}/endpoints`);
  return endpoints.map((/** @type {Endpoint} */ it) => ({ ...it, tenant }));
}

/** @type {import("./table.js").Column<Endpoint>[]} */
const COLUMNS = [
  ["Endpoint", (it) =>
    twoLines(link(code(it.endpoint_id), `/endpoints/${it.tenant}/${it.endpoint_id}`), it.url), "wide"],
  ["Tenant", (it) => it.tenant],
  ["Status", (it) => badge(it.status)],
  ["Topics", (it) => chips(it.topics), "wide"],
  ["Failures in a row", (it) =>
    (it.consecutive_failures ? badge(formatCount(it.consecutive_failures), "warning") : "0"), "number"],
];

/** @param {import("./types.js").PageContext} context */
export async function endpointsPage({ query }) {
  const tenantIds = (await getTenants()).map((it) => it.tenant);
  const selectedIds = tenantIds.filter((tenant) => !query.tenant || tenant === query.tenant);
  const load = async (cursor = "0") => {
    const end = Number(cursor) + TENANTS_PER_PAGE;
    const lists = await Promise.all(selectedIds.slice(Number(cursor), end).map(getEndpoints));
    return { data: lists.flat(), next_cursor: end < selectedIds.length ? String(end) : null };
  };
  const emptyState = empty("endpoints", "No endpoints",
    ["A tenant registers one with ", code("POST /v1/endpoints"), ", and is then notified of each job that ends."]);
  return [
    heading("Endpoints", "Where tenants receive their webhooks."),
    panel(
      filterForm("/endpoints", query, field("Tenant", select("tenant", [["", "Any"], ...tenantIds], query.tenant))),
      await pagedTable(COLUMNS, load, emptyState)),
  ];
}

/**
 * @param {string} path
 * @param {string} title
 * @param {import("./dom.js").Child} content
 * @param {object} [fixedFields]
 */
function confirmReplay(path, title, content, fixedFields) {
  openFormDialog({ title, action: "Replay" }, content, async (values) => {
    const responses = await postAllPages(`${path}/replay`, { ...values, ...fixedFields });
    const total = responses.reduce((sum, it) => sum + it.replayed, 0);
    showToast(total ? `Sending ${pluralize(total, "event")} again.` : "Nothing was missed since then.");
    reload();
  });
}

/** @type {(endpoint: Endpoint) => HTMLElement} */
const describeEndpoint = ({ tenant, url }) => propertyList({ Tenant: tenant, URL: code(url) });

/** @type {(path: string, endpoint: Endpoint) => void} */
function confirmDisable(path, endpoint) {
  const options = { title: "Disable this endpoint?", action: "Disable endpoint", isDangerous: true };
  const warning = h("p", {}, "Nothing is sent to it until its tenant enables it again. The operator cannot enable it.");
  openFormDialog(options, [describeEndpoint(endpoint), warning], async () => {
    await send("POST", `${path}/disable`);
    showToast(`Disabled ${endpoint.endpoint_id}.`);
    reload();
  });
}

/** @type {(path: string, endpoint: Endpoint) => void} */
function confirmDelete(path, endpoint) {
  const options = { title: "Delete this endpoint?", action: "Delete endpoint", isDangerous: true };
  const warning = h("p", {}, "Nothing more is sent to it, and its events cannot be replayed. This cannot be undone.");
  openFormDialog(options, [describeEndpoint(endpoint), warning], async () => {
    await send("DELETE", path);
    showToast(`Deleted ${endpoint.endpoint_id}.`);
    navigate("/endpoints", { tenant: endpoint.tenant });
  });
}

/** @param {import("./types.js").PageContext} context */
export async function endpointPage({ ids: [tenant, id] }) {
  const path = `/tenants/${tenant}/endpoints/${id}`;
  const endpoint = (await getEndpoints(tenant)).find((it) => it.endpoint_id === id);
  if (!endpoint) throw new ApiError(404, { detail: "There is no such endpoint. It may have been deleted." });
  const isEnabled = endpoint.status === "enabled";

  const replayOne = (/** @type {string} */ event) =>
    confirmReplay(path, "Replay this event?",
      h("p", {}, code(event), " is sent again, even if it was delivered."), { event_id: event });
  function replayMissed() {
    const since = Object.assign(timeInput("since", new Date(Date.now() - DAY_MS).toISOString()), { required: true });
    confirmReplay(path, "Replay missed events",
      field("Since (UTC)", since, "Sends each event that failed and is still undelivered."));
  }

  /** @type {import("./table.js").Column<import("./types.js").DeliveryAttempt>[]} */
  const columns = [
    ["Time (UTC)", (it) => time(it.ts_utc)],
    ["Event", (it) =>
      twoLines(/^job_[0-9a-f]{32}$/.test(it.event_id) ? jobLink(it.event_id) : code(it.event_id), it.topic)],
    ["Response", (it) =>
      [badge(String(it.status ?? "none"), it.code ? "error" : "success"), " ", it.code && code(it.code)], "wide"],
    ["Attempt", (it) => it.attempt, "number"],
    ["Took", (it) => formatDuration(it.duration_ms), "number"],
    ["Actions", (it) => isEnabled && button("Replay", () => replayOne(it.event_id), "small"), "controls"],
  ];
  const emptyState = empty("endpoints", "No attempts yet",
    "Each delivery attempt appears here, with the receiver's response.");
  return [
    heading(["Endpoint", badge(endpoint.status)], [link("Endpoints", "/endpoints"), " / ", code(id)],
      button("Refresh", reload),
      isEnabled && button("Disable", () => confirmDisable(path, endpoint)),
      button("Delete", () => confirmDelete(path, endpoint)),
      isEnabled && button("Replay missed", replayMissed, "primary")),
    !isEnabled && banner("warning", "Nothing is sent to this endpoint",
      h("p", {}, "Only its tenant can enable it again. What it missed can then be replayed.")),
    card("Details", null, padded(propertyList({
      URL: code(endpoint.url),
      Tenant: tenant,
      Topics: chips(endpoint.topics),
      "Own headers": endpoint.header_names.length > 0 && chips(endpoint.header_names),
      "Failures in a row": formatCount(endpoint.consecutive_failures),
      Created: [time(endpoint.created_at), " by ", code(endpoint.key_id)],
    }))),
    card("Attempts", "Newest first",
      await pagedTable(columns, (cursor) => get(`${path}/attempts`, { cursor }), emptyState)),
  ];
}
