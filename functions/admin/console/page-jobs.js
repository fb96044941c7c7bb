import { get, getConfig, getTenants } from "./api.js";
import { formatElapsed } from "./format.js";
import { field, filterForm, input, select, timeInput } from "./forms.js";
import { rerunMatching, stopMatching } from "./job-actions.js";
import { navigate } from "./navigation.js";
import { pagedTable } from "./table.js";
import { badge, button, code, empty, heading, jobLink, linkButton, panel, time, twoLines } from "./widgets.js";

/** @typedef {import("./types.js").Job} Job */

const FILTERS = ["tenant", "job_type", "status", "failure_code", "key_id", "idempotency_key", "since", "until"];
const UNFINISHED = ["accepted", "queued", "running"];
const FAILURE_CODES = [
  "JOB_LLM_UNREACHABLE", "JOB_STEP_RETRY_EXHAUSTED", "JOB_STEP_FAILED", "JOB_BUDGET_EXHAUSTED", "JOB_DEADLINE_EXCEEDED",
  "JOB_STOPPED", "JOB_ENVELOPE_ASSEMBLY_ERROR", "JOB_INTERNAL_ERROR", "JOB_TYPE_NOT_IMPLEMENTED",
  "X_EXPORT_ROW_INVALID", "X_EXPORT_PART_TOO_LARGE", "X_EXPORT_TOO_MANY_PARTS", "X_BACKFILL_ENVIRONMENT",
  "X_BACKFILL_APPLIED", "X_BACKFILL_STALLED",
];

/** @type {import("./table.js").Column<Job>[]} */
export const JOB_COLUMNS = [
  ["Job", (it) => jobLink(it.job_id)],
  ["Status", (it) => twoLines(badge(it.status), it.superseded_by && "superseded")],
  ["Type", (it) => it.job_type],
  ["Tenant", (it) => it.tenant],
  ["Created (UTC)", (it) => time(it.created_at)],
  ["Took", (it) => it.completed_at && formatElapsed(it.created_at, it.completed_at), "number"],
  ["Failure", ({ failure }) => failure && twoLines(code(failure.code), failure.step && `at ${failure.step}`), "wide"],
];

/** @param {import("./types.js").PageContext} context */
export async function jobsPage({ query }) {
  const { id = "" } = query;
  const filter = Object.fromEntries(Object.entries(query).filter(([name, value]) => value && FILTERS.includes(name)));
  if (id.startsWith("key_")) filter.key_id = id;
  const isFiltered = Object.keys(filter).length > 0;
  const emptyState = isFiltered
    ? empty("jobs", "No job matches", "Widen the time window, or clear a filter.", linkButton("Clear filters", "/jobs"))
    : empty("jobs", "No jobs yet", ["Submit one here, or with ", code("jobspine run"), "."],
      linkButton("Submit a job", "/submit"));
  const [tenants, { job_types: types }, results] = await Promise.all([
    getTenants(), getConfig(),
    pagedTable(JOB_COLUMNS, (cursor) => get("/jobs", { ...filter, cursor, limit: 50 }), emptyState),
  ]);

  const idInput = input("id",
    { value: filter.key_id, placeholder: "job_… or key_…", pattern: "\\s*(job|key)_\\w+\\s*" });
  const idempotencyKeyInput = input("idempotency_key", { value: filter.idempotency_key });
  const anyOption = ["", "Any"];
  const tenantSelect =
    select("tenant", [anyOption, ...tenants.map((it) => it.tenant), ["~operator", "The operator"]], filter.tenant);
  const searchForm = filterForm("/jobs", filter,
    field("Tenant", tenantSelect),
    field("Type", select("job_type", [anyOption, ...types.map((it) => it.name)], filter.job_type)),
    field("Status", select("status", [anyOption, ...UNFINISHED, "completed", "failed"], filter.status)),
    field("Failure code", select("failure_code", [anyOption, ...FAILURE_CODES], filter.failure_code)),
    field("Since (UTC)", timeInput("since", filter.since)),
    field("Until (UTC)", timeInput("until", filter.until)),
    field("Job or key id", idInput),
    field("Idempotency key", idempotencyKeyInput));
  // An idempotency key is unique only within a tenant, so the API requires `tenant` or `key_id` with it.
  searchForm.addEventListener("input", () => {
    const isTenantMissing = idempotencyKeyInput.value.trim() && !tenantSelect.value && !idInput.value.trim();
    tenantSelect.setCustomValidity(isTenantMissing ? "Select a tenant to search by idempotency key." : "");
  });
  // A job id opens that job's page instead of filtering the list.
  searchForm.addEventListener("submit", (event) => {
    if (!idInput.value.trim().startsWith("job_")) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    navigate(`/jobs/${idInput.value.trim()}`);
  }, { capture: true });

  const isUnfinished = UNFINISHED.includes(filter.status);
  const isEnded = Boolean(filter.failure_code || (filter.status && !isUnfinished));
  // The bulk routes have no `idempotency_key` filter, and without it they would match more jobs than the list shows.
  const hasBulkActions = isFiltered && !filter.idempotency_key;
  return [
    heading("Jobs", "Newest first. Open one for its steps, prompts and costs.",
      hasBulkActions && !isEnded && button("Stop matching", () => stopMatching(filter)),
      hasBulkActions && !isUnfinished && button("Rerun matching", () => rerunMatching(filter)),
      !isFiltered && linkButton("Submit a job", "/submit", "primary")),
    panel(searchForm, results),
  ];
}
