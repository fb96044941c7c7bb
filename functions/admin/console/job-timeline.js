// A job's attempts on one time axis. Each expands to show its prompt, response and error.

import { track } from "./chart.js";
import { h, setChildren } from "./dom.js";
import { formatCount, formatElapsed, formatUsd, pluralize } from "./format.js";
import { badge, button, card, empty, jobLink, link, muted, padded, propertyList, textBlock, time } from "./widgets.js";

/** @typedef {import("./types.js").Attempt} Attempt */
/** @typedef {import("./types.js").JobDetail} JobDetail */

const TONES = { done: "accent", rejected: "error", failed: "error", abandoned: "warning", open: "in-progress" };
/** The minimum width of an attempt's bar as a fraction of the axis, so that short attempts are visible. */
const MIN_BAR_WIDTH = 0.02;
const INITIAL_ROW_COUNT = 40;

/**
 * Returns the `data-key` that preserves an attempt's open state when the page polls.
 * @type {(attempt: Attempt) => string}
 */
const getAttemptKey = ({ step, number }) => `${step}#${number}`;

/** @type {(attempt: Attempt) => HTMLElement | null} */
const renderRawOutput = (attempt) => (attempt.raw_output === null ? null
  : h("details", { class: "raw-output", "data-key": `${getAttemptKey(attempt)}/raw_output` },
    h("summary", {}, "Verbatim response"), textBlock(null, attempt.raw_output)));

/** @type {(job: JobDetail, attempt: Attempt, isFocused: boolean) => HTMLElement} */
function renderTranscript(job, attempt, isFocused) {
  const { model, outcome, cost_usd: cost, reused_from: source } = attempt;
  const texts = {
    [attempt.state === "rejected" ? "Schema violation" : "Error"]: attempt.error,
    System: attempt.system,
    Prompt: attempt.prompt,
    [`Repair prompt, sent after the response of attempt ${attempt.repair_of}`]: attempt.repair_prompt,
    [model || source ? "Response" : "Output"]: attempt.output,
  };
  return padded(
    propertyList({
      Started: time(attempt.started_at),
      Model: model,
      "Response model": attempt.response_model !== model && attempt.response_model,
      Cost: outcome === "unknown" ? badge("unknown") : cost && formatUsd(cost),
      "Wakes at": time(attempt.wake_at),
      "Retry at": time(attempt.retry_at),
      "Reused from": source && jobLink(source),
    }),
    h("div", { class: "texts" }, Object.entries(texts).map(([label, text]) => text !== null && textBlock(label, text))),
    renderRawOutput(attempt),
    source && h("p", { class: "muted" }, "No request was sent. This is the stored response of an earlier run."),
    attempt.input_changed && h("p", { class: "muted" },
      "The job now produces a different input for this step. The result shown is for the original input."),
    attempt.truncated && h("p", { class: "muted" }, "Some text was truncated. ",
      !isFocused && link("Show more of this step", `/jobs/${job.job_id}`, { step: attempt.step })));
}

/** @type {(job: JobDetail, step: string | undefined) => HTMLElement} */
export function renderTimeline(job, step) {
  const { attempts, attempts_omitted: omitted } = job;
  const note = step
    ? [`Only ${step} · `, link("Show every step", `/jobs/${job.job_id}`)]
    : attempts.length > 0 &&
      pluralize(attempts.length, "attempt") + (omitted ? `, and ${formatCount(omitted)} not shown` : "");
  if (!attempts.length) {
    const explanation = job.completed_at ? "The job ended without recording one." : "They appear here as the job runs.";
    return card("Timeline", note, empty("schedules", "No steps", explanation));
  }
  const times = attempts.flatMap((it) => [it.started_at, it.ended_at ?? it.started_at]).map(Date.parse);
  const [start, end] = [Math.min(...times), Math.max(...times)];
  const toOffset = (/** @type {string} */ at) => ((Date.parse(at) - start) / (end - start || 1)) * (1 - MIN_BAR_WIDTH);
  const expandedAttempt = attempts.filter((it) => it.step === (step ?? job.failure?.step)).pop();

  /** @param {Attempt} it */
  function renderRow(it) {
    const to = it.ended_at || it.state !== "open" ? toOffset(it.ended_at ?? it.started_at) + MIN_BAR_WIDTH : 1;
    return h("details", { class: "attempt", "data-key": getAttemptKey(it), open: it === expandedAttempt },
      h("summary", {},
        h("span", { class: "step" }, h("strong", {}, it.step), it.number > 1 && muted(` attempt ${it.number}`),
          it.fallback_model && h("div", { class: "fallback" }, badge(`fallback: ${it.fallback_model}`, "warning"))),
        badge(it.reused_from && it.state === "done" ? "reused" : it.state),
        track({ from: toOffset(it.started_at), to, tone: TONES[it.state] }),
        h("span", { class: "duration" }, it.ended_at && formatElapsed(it.started_at, it.ended_at))),
      renderTranscript(job, it, Boolean(step)));
  }

  // Attempts that did not succeed are always shown, even beyond INITIAL_ROW_COUNT.
  const initialAttempts = attempts.filter((it, index) =>
    index < INITIAL_ROW_COUNT || it === expandedAttempt || it.state !== "done");
  const rows = h("div", {}, initialAttempts.map(renderRow));
  const showAll = () =>
    setChildren(rows, attempts.map(renderRow)).querySelectorAll("summary")[INITIAL_ROW_COUNT].focus();
  if (initialAttempts.length < attempts.length) {
    rows.append(h("footer", { class: "more" },
      button(`Show ${formatCount(attempts.length - initialAttempts.length)} more`, showAll)));
  }
  return card("Timeline", note, rows);
}
