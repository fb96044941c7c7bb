// Stop and rerun, for one job or for a search.

import { createIdempotencyKey, postAllPages, send } from "./api.js";
import { openFormDialog, showToast } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, getErrorMessage, pluralize } from "./format.js";
import { field, select } from "./forms.js";
import { navigate, reload } from "./navigation.js";
import { propertyList } from "./widgets.js";

/** @typedef {import("./types.js").BulkActionResult} BulkActionResult */
/** @typedef {Record<string, string>} Filter */

const STOP_WARNING = "A stopped job fails with JOB_STOPPED, and its tenant is notified. Costs so far still count.";
const USAGE_NOTE = "Units count once across all runs of a submission. Model cost always counts.";

const definitionField = () =>
  field("Definition",
    select("definition", [["current", "The current one"], ["original", "The one that the job ran on"]]),
    "An identical model or HTTP request reuses the earlier response. A changed HTTP request fails the job if the " +
    "original succeeded. A step with on_rerun = \"execute\" always sends its request.");

/** @param {BulkActionResult[]} responses */
function extractJobId(responses) {
  const [job] = responses.flatMap((it) => it.jobs);
  if (job.skipped) throw new Error(`Nothing was done: ${job.skipped}.`);
  return job.job_id;
}

/** @param {string} id */
export function stopJob(id) {
  const options = { title: "Stop this job?", action: "Stop job", isDangerous: true };
  openFormDialog(options, h("p", {}, STOP_WARNING), async () => {
    extractJobId(await postAllPages("/jobs/stop", { job_ids: [id] }));
    reload();
  });
}

/** @param {import("./types.js").Job} job */
export function rerunJob({ job_id: id, superseded_by: nextJobId }) {
  // One idempotency key per dialog: a retry in this dialog creates no duplicate, but a later rerun creates a new job.
  const key = createIdempotencyKey();
  const content = [
    h("p", {}, "This creates a new job with the same input, for the same tenant. ", USAGE_NOTE),
    nextJobId && h("p", {}, "This job was already rerun. The new job follows the latest run, which must have ended."),
    definitionField(),
  ];
  openFormDialog({ title: "Rerun this job?", action: "Rerun job" }, content, async ({ definition }) => {
    navigate(`/jobs/${extractJobId(await postAllPages("/jobs/rerun", { job_ids: [id], definition }, key))}`);
  });
}

/** @param {BulkActionResult[]} responses */
function describeAlreadyRerun(responses) {
  const omittedCount = responses.reduce((sum, it) => sum + (it.already_rerun ?? 0), 0);
  return omittedCount ? ` Omitted ${formatCount(omittedCount)} as already rerun.` : "";
}

/**
 * Returns the dry run's pages up to the first that matches a job. A page can be empty and still have a cursor.
 * @type {(path: string, filter: Filter) => Promise<BulkActionResult[]>}
 */
async function fetchDryRunPages(path, filter) {
  const pages = [];
  for (let cursor; ;) {
    /** @type {BulkActionResult} */
    const page = await send("POST", path, { ...filter, dry_run: true, cursor });
    pages.push(page);
    if (page.matched || !page.next_cursor) return pages;
    cursor = page.next_cursor;
  }
}

/**
 * Counts with a dry run first, so that the operator can confirm the number of jobs.
 * @type {(verb: "Stop" | "Rerun", filter: Filter, content: import("./dom.js").Child) => Promise<void>}
 */
async function confirmBulkAction(verb, filter, content) {
  const [path, isStop] = [`/jobs/${verb.toLowerCase()}`, verb === "Stop"];
  /** @type {BulkActionResult[]} */
  let dryRunPages;
  try {
    dryRunPages = await fetchDryRunPages(path, filter);
  } catch (error) {
    showToast(getErrorMessage(error));
    return;
  }
  const [dryRunResult, omittedNote] = [dryRunPages[dryRunPages.length - 1], describeAlreadyRerun(dryRunPages)];
  if (!dryRunResult.matched) {
    showToast(omittedNote
      ? `No job to rerun.${omittedNote}`
      : `No ${isStop ? "unfinished" : "ended"} job matches this search.`);
    return;
  }
  const action = `${verb} ${dryRunResult.next_cursor ? "at least " : ""}${pluralize(dryRunResult.matched, "job")}`;
  const options = { title: `${action}?`, action, isDangerous: isStop };
  const summary = [propertyList(filter), omittedNote ? h("p", {}, omittedNote) : null];
  openFormDialog(options, [summary, content], async (values) => {
    /** @type {BulkActionResult[]} */
    const responses = await postAllPages(path, { ...filter, ...values });
    // The reruns that an identical request created are counted in `already_rerun`.
    const jobs = responses.flatMap((it) => it.jobs).filter((it) => !(it.skipped && it.rerun_of));
    const skipped = jobs.filter((it) => it.skipped);
    const skippedNote = skipped.length ? ` Skipped ${skipped.length}, the first because ${skipped[0].skipped}.` : "";
    const outcome = `${isStop ? "Stopping" : "Reran"} ${pluralize(jobs.length - skipped.length, "job")}.`;
    showToast(outcome + describeAlreadyRerun(responses) + skippedNote);
    reload();
  });
}

/** @type {(filter: Filter) => Promise<void>} */
export const stopMatching = (filter) => confirmBulkAction("Stop", filter, h("p", {}, STOP_WARNING));

/** @type {(filter: Filter) => Promise<void>} */
export const rerunMatching = (filter) =>
  confirmBulkAction("Rerun", filter, [
    h("p", {}, "Superseded jobs are omitted, and repeating this action on the same definition creates no job. ",
      "To rerun a rerun on the same definition, use its own page."),
    h("p", {}, USAGE_NOTE),
    definitionField(),
  ]);
