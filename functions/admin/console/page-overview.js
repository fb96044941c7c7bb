import { get, getConfig } from "./api.js";
import { barChart, legend, throughputChart } from "./chart.js";
import { h } from "./dom.js";
import { DAY_MS, formatCount, formatElapsed, formatUsd, pluralize } from "./format.js";
import { createPollingView } from "./navigation.js";
import { table } from "./table.js";
import {
  badge, banner, card, code, collapsible, empty, heading, link, linkButton, muted, padded, stat, time, twoLines,
} from "./widgets.js";

/** @typedef {import("./types.js").Overview} Overview */
/** @typedef {import("./types.js").Usage} Usage */
/** @typedef {import("./types.js").UsageRow} UsageRow */
/** @typedef {import("./types.js").Wait} Wait */

const PERIODS = [7, 14, 30];
const REFRESH_MS = 15000;
const SWEEP_OVERDUE_MS = 10 * 60000;
const MAX_BARS = 8;
const MAX_EXPANDED_WAITS = 10;

/** @type {Record<Wait["resource"], string>} */
const RESOURCE_NAMES = {
  job_slot: "Job slot",
  memory: "Worker memory",
  socket: "Socket",
  call_slot: "Model call slot",
  provider_quota: "Provider quota",
  service_rate: "Service rate limit",
  monthly_budget: "Monthly budget",
};

/** @param {number} days */
async function loadOverview(days) {
  /** @type {Overview} */
  const health = await get("/overview");
  // Use the server's date, because the browser's clock may be wrong.
  const since = new Date(Date.parse(health.now.slice(0, 10)) - (days - 1) * DAY_MS).toISOString();
  /** @type {Usage[]} */
  const [byDay, byTenant, byModel] = await Promise.all(
    ["day", "tenant", "model"].map((group) => get("/usage", { since, group_by: group })));
  return { health, since, byDay, byTenant, byModel };
}

/** @param {Overview} health */
function renderAlarms({ now, outages, queues, last_sweep_at: sweptAt }) {
  return [
    outages.map((it) =>
      banner("error", `${it.model} is down${it.down_since ? `, for ${formatElapsed(it.down_since, now)} so far` : ""}`,
        h("p", {}, it.reason), h("p", {}, "Its jobs are deferred until it recovers."))),
    queues.filter((it) => it.dead_letters > 0).map((it) =>
      banner("error", `${pluralize(it.dead_letters, "dead letter")} from the ${it.queue} queue`,
        h("p", {}, "Its function failed on them repeatedly. The cause is in that function's log."))),
    sweptAt && Date.parse(now) - Date.parse(sweptAt) > SWEEP_OVERDUE_MS &&
      banner("warning", `The scheduler last swept ${formatElapsed(sweptAt, now)} ago`,
        h("p", {}, "Until it runs, schedules do not fire and lost work is not recovered.")),
  ];
}

/** @type {(health: Overview, total: UsageRow, since: string) => HTMLElement} */
function renderStats({ now, queues }, total, since) {
  const sum = (/** @type {"waiting" | "running"} */ state) =>
    formatCount(queues.reduce((subtotal, it) => subtotal + it[state], 0)) + (queues.some((it) => it.capped) ? "+" : "");
  const [oldest] = queues.flatMap((it) => it.oldest_waiting_at ?? []).sort();
  const formatShare = (/** @type {number} */ part) =>
    total.jobs ? `${((100 * part) / total.jobs).toFixed(1)}% of ended jobs` : "None in this period";
  const unknownCostNote = total.unknown_calls > 0 && `+ up to ${formatUsd(total.unknown_max_usd)} unknown`;
  return h("div", { class: "stats" },
    stat("Waiting", sum("waiting"), oldest ? `Oldest for ${formatElapsed(oldest, now)}` : "No backlog"),
    stat("Running", link(sum("running"), "/jobs", { status: "running" }), "Right now"),
    stat("Completed", link(formatCount(total.completed), "/jobs", { status: "completed", since }),
      formatShare(total.completed)),
    stat("Failed", link(formatCount(total.failed), "/jobs", { status: "failed", since }), formatShare(total.failed),
      total.failed ? "error" : "neutral"),
    stat("Spend", formatUsd(total.cost_usd), unknownCostNote || pluralize(total.calls, "model call")));
}

/** @type {(usage: Usage, since: string, days: number) => HTMLElement} */
function renderThroughput({ data, total }, since, days) {
  const series = Array.from({ length: days }, (_, index) => {
    const day = new Date(Date.parse(since) + index * DAY_MS).toISOString().slice(0, 10);
    return { completed: 0, failed: 0, ...data.find((it) => it.day === day), day };
  });
  return card("Throughput", legend({ accent: "Completed", error: "Failed" }), total.jobs
    ? padded(throughputChart(series))
    : empty("jobs", "No job has ended in this period", "Jobs are counted here on the day they end.",
      linkButton("Submit a job", "/submit", "primary")));
}

/** @type {(total: UsageRow, since: string) => HTMLElement} */
function renderFailures(total, since) {
  const bars = Object.entries(total.failures).sort((a, b) => b[1] - a[1]).map(([name, size]) =>
    ({ label: link(code(name), "/jobs", { failure_code: name, since }), text: formatCount(size), size }));
  return card("Failures by code", null,
    bars.length ? padded(barChart(bars, "error")) : empty("ok", "No failures", "No job has failed in this period."));
}

/** @type {(usage: Usage, by: "tenant" | "model") => HTMLElement} */
function renderSpend({ data }, by) {
  const bars = data.filter((it) => it.calls > 0).map((it) => ({
    label: by === "tenant" ? link(it.tenant, "/jobs", { tenant: it.tenant }) : it.model,
    text: [formatUsd(it.cost_usd), it.unknown_calls > 0 && muted(` + up to ${formatUsd(it.unknown_max_usd)}`)],
    size: Number(it.cost_usd),
    unknownSize: Number(it.unknown_max_usd),
  })).sort((a, b) => b.size - a.size);
  const truncationNote = bars.length > MAX_BARS && h("p", { class: "muted" },
    `The top ${MAX_BARS} of ${formatCount(bars.length)}. `, code("jobspine usage"), " lists them all.");
  return card(`Spend by ${by}`, legend({ accent: "Known", warning: "Unknown, at most" }), bars.length
    ? padded(barChart(bars.slice(0, MAX_BARS)), truncationNote)
    : empty("overview", "Nothing spent", "Each call to a model adds its cost here."));
}

/** @param {Overview} health */
function renderWaits({ now, waits }) {
  if (!waits.length) {
    return card("Waits", null,
      empty("ok", "Nothing is waiting", "A tenant that waits for a slot, memory, a quota or its budget appears here."));
  }
  /** @type {import("./table.js").Column<Wait>[]} */
  const columns = [
    ["Tenant", (it) => link(it.tenant, "/jobs", { tenant: it.tenant })],
    ["Waiting for", (it) => twoLines(RESOURCE_NAMES[it.resource] ?? it.resource, it.target), "wide"],
    // Unclaimed jobs are sampled, so their count is a lower bound.
    ["Jobs or requests", (it) => formatCount(it.count) + (it.resource === "job_slot" ? "+" : ""), "number"],
    ["Longest wait", (it) => formatElapsed(it.since, now), "number"],
  ];
  const newerWaits = waits.slice(MAX_EXPANDED_WAITS);
  return card("Waits", "Longest first", table(columns, waits.slice(0, MAX_EXPANDED_WAITS)),
    newerWaits.length > 0 && padded(collapsible("Shorter waits", false, table(columns, newerWaits))));
}

/** @param {Overview} health */
function renderQueues({ now, queues, outages, last_sweep_at: sweptAt }) {
  /** @type {(state: "waiting" | "running") => (it: import("./types.js").Queue) => string | null} */
  const jobs = (state) => (it) => (it.queue === "webhooks" ? null : formatCount(it[state]) + (it.capped ? "+" : ""));
  const note = [
    outages.length ? "" : "No model is down · ", sweptAt ? ["Last sweep ", time(sweptAt)] : "No sweep yet",
  ];
  return card("Queues", note, table([
    ["Queue", (it) => h("strong", {}, it.queue)],
    ["SQS messages", (it) => formatCount(it.tickets), "number"],
    ["Waiting", jobs("waiting"), "number"],
    ["Running", jobs("running"), "number"],
    ["Oldest waiting", (it) => it.oldest_waiting_at && formatElapsed(it.oldest_waiting_at, now), "number"],
    ["Dead letters", (it) => (it.dead_letters ? badge(formatCount(it.dead_letters), "error") : "0"), "number"],
  ], queues));
}

/** @param {import("./types.js").PageContext} context */
export async function overviewPage({ query, signal }) {
  const days = PERIODS.find((it) => it === Number(query.days)) ?? PERIODS[0];
  const periods = h("nav", { class: "segments", "aria-label": "Period" },
    PERIODS.map((it) => h("a", { href: `#/?days=${it}`, "aria-current": String(it === days) }, `${it} days`)));
  const { warnings } = await getConfig();
  return createPollingView(signal, () => loadOverview(days), ({ health, since, byDay, byTenant, byModel }) => [
    heading(["Overview", badge(health.environment)], `The stack now, and its last ${days} days in UTC.`, periods),
    renderAlarms(health),
    warnings.map((warning) => banner("warning", "The configuration needs attention", h("p", {}, warning))),
    renderStats(health, byDay.total, since),
    h("div", { class: "split" }, renderThroughput(byDay, since, days), renderFailures(byDay.total, since)),
    h("div", { class: "halves" }, renderSpend(byTenant, "tenant"), renderSpend(byModel, "model")),
    renderWaits(health),
    renderQueues(health),
  ], () => REFRESH_MS);
}
