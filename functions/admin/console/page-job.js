// The job detail page. It polls until the job and its deliveries have ended.

import { get, getApiUrl } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatElapsed, formatJson, formatUnits, formatUsd, pluralize } from "./format.js";
import { rerunJob, stopJob } from "./job-actions.js";
import { renderCosts } from "./job-costs.js";
import { renderTimeline } from "./job-timeline.js";
import { createPollingView } from "./navigation.js";
import { table } from "./table.js";
import {
  actions, badge, banner, button, card, code, collapsible, heading, jobLink, link, muted, padded, propertyList, stat,
  textBlock, time, twoLines,
} from "./widgets.js";

/** @typedef {import("./types.js").JobDetail} JobDetail */

const MAX_PART_LINKS = 100;

/** @type {(job: JobDetail) => boolean} */
const hasEnded = (job) => job.status === "completed" || job.status === "failed";

/** @param {JobDetail} job */
function renderCause({ failure, errors }) {
  if (!failure) return null;
  const lines = [...new Set([failure.detail, ...errors])].filter(Boolean);
  return h("section", { "aria-label": "Cause" },
    banner("error", [code(failure.code), failure.step && [" at step ", code(failure.step)]],
      h("ol", { class: "causes" }, lines.map((line) => h("li", {}, line)))));
}

/** @param {JobDetail} job */
function renderStats(job) {
  const { spend, chain, signature, started_at: startedAt, completed_at: endedAt } = job;
  const inputTokens = spend.input_tokens + spend.cache_read_tokens + spend.cache_write_tokens;
  const unknownCostNote = spend.unknown_calls > 0 && `+ up to ${formatUsd(spend.unknown_max_usd)} unknown`;
  return h("div", { class: "stats" },
    stat("Took", endedAt ? formatElapsed(job.created_at, endedAt) : "…",
      startedAt ? `${formatElapsed(job.created_at, startedAt)} in the queue` : "Not started"),
    stat("Tokens", formatCount(inputTokens + spend.output_tokens),
      `${formatCount(inputTokens)} in, ${formatCount(spend.output_tokens)} out`),
    stat("Cost", formatUsd(spend.cost_usd), unknownCostNote || pluralize(spend.calls, "model call")),
    stat("Ledger chain", chain.ok ? "Intact" : "Broken", chain.fault ?? pluralize(spend.calls, "cost row"),
      chain.ok ? "success" : "error"),
    signature
      ? stat("Signature", signature.ok ? "Valid" : "Invalid", signature.fault ?? "Ed25519",
        signature.ok ? "success" : "error")
      : stat("Signature", "None", "Only results are signed"));
}

/** @param {JobDetail} job */
function renderParts(job) {
  const manifest = /** @type {import("./types.js").Manifest} */ (job.result);
  const links = Array.from({ length: Math.min(manifest.parts, MAX_PART_LINKS) }, (_, number) =>
    h("a", { class: "button", href: getApiUrl(`/exports/${job.job_id}/parts/${number}`), target: "_blank" },
      `part-${number}.${manifest.format}`));
  return card("Download", `${pluralize(manifest.rows, "row")}, ${pluralize(manifest.bytes, "byte")}`,
    padded(actions(links), manifest.parts > 1 &&
      h("p", { class: "muted" }, code("jobspine exports download"),
        ` joins all ${formatCount(manifest.parts)} parts.`)));
}

/** @param {JobDetail} job */
function renderResult(job) {
  if (job.envelope_url) {
    const envelope = h("a", { href: job.envelope_url, target: "_blank" }, "Open its envelope");
    return card("Result", null,
      padded(h("p", {}, "It is too large to show. ", envelope, "; the link lasts five minutes.")));
  }
  if (job.result === undefined) return null;
  return [
    job.definition?.work === "export" && renderParts(job),
    card("Result", null, padded(textBlock(null, typeof job.result === "string" ? job.result : formatJson(job.result)))),
  ];
}

/** @param {JobDetail} job */
function renderDeliveries(job) {
  const emptyText = hasEnded(job)
    ? "No webhook_url or endpoint needed a notification."
    : "They start when the job ends.";
  return card("Deliveries", null, job.deliveries.length === 0 ? padded(muted(emptyText)) : table([
    ["To", ({ endpoint_id: id }) =>
      (id ? link(code(id), `/endpoints/${job.tenant}/${id}`) : "The job's webhook_url"), "wide"],
    ["State", (it) => badge(it.state)],
    ["Attempts", (it) => formatCount(it.attempts), "number"],
    ["Last error", (it) => it.code && code(it.code), "wide"],
    ["Next attempt (UTC)", (it) => time(it.next_at)],
  ], job.deliveries));
}

/** @param {JobDetail} job */
function renderUnits({ units, rerun_of: previousJobId }) {
  if (units === null) return null;
  const text = formatUnits(units);
  return twoLines(text, previousJobId && text === "0" && "Only a submission's first completed run has units.");
}

/** @param {JobDetail} job */
function renderDetails(job) {
  const digest = (/** @type {string | null} */ hex) => hex && h("code", { class: "digest", title: hex }, hex);
  return card("Details", "Times are UTC", padded(propertyList({
    Tenant: link(job.tenant, "/jobs", { tenant: job.tenant }),
    Key: job.key_id && link(code(job.key_id), "/jobs", { key_id: job.key_id }),
    "Rerun of": job.rerun_of && jobLink(job.rerun_of),
    "Superseded by": job.superseded_by && jobLink(job.superseded_by),
    Units: renderUnits(job),
    "Schema version": job.schema_version,
    Created: time(job.created_at),
    "Stop asked": time(job.stop_requested_at),
    Ended: time(job.completed_at),
    Webhook: job.webhook_url && code(job.webhook_url),
    Payload: digest(job.payload_sha256),
    Definition: digest(job.definition_sha256),
    "Ledger head": digest(job.ledger_head),
  })));
}

/** @param {JobDetail} job */
function renderDocuments(job) {
  const tooLarge = h("p", {}, "It is too large to show. It is stored as ", code(job.payload_ref), ".");
  return card("Documents", null,
    collapsible("Submission", true, job.payload === null ? tooLarge : textBlock(null, formatJson(job.payload))),
    job.metadata !== null && collapsible("Metadata", false, textBlock(null, formatJson(job.metadata))),
    collapsible("Definition", false, textBlock(null, formatJson(job.definition))),
    job.envelope !== undefined && collapsible("Envelope", false, textBlock(null, formatJson(job.envelope))));
}

/** @param {JobDetail} job */
function getPollDelayMs(job) {
  // Each job detail request makes many reads, so older jobs are polled less often.
  const age = Date.now() - Date.parse(job.stop_requested_at ?? job.completed_at ?? job.created_at);
  const isFinal = hasEnded(job) && !job.deliveries.some((it) => it.state === "pending");
  return isFinal ? null : Math.min(Math.max(age / 10, 500), 10000);
}

/** @param {import("./types.js").PageContext} context */
export function jobPage({ ids: [id], query: { step }, signal }) {
  /** @param {JobDetail} job */
  const render = async (job) => [
    heading([job.job_type, badge(job.stop_requested_at && !hasEnded(job) ? "stopping" : job.status)],
      [link("Jobs", "/jobs"), " / ", code(id)],
      hasEnded(job) ? button("Rerun", () => rerunJob(job), "primary") : button("Stop", () => stopJob(id), "danger")),
    renderCause(job),
    renderStats(job),
    h("div", { class: "split top" },
      h("div", { class: "stack" }, renderResult(job), renderTimeline(job, step)),
      h("div", { class: "stack" }, renderDetails(job), renderDocuments(job))),
    await renderCosts(job),
    renderDeliveries(job),
  ];
  return createPollingView(signal, () => get(`/jobs/${id}`, { step }), render, getPollDelayMs);
}
