// Maps the URL hash to a page.

import { ApiError } from "./api.js";
import { setChildren } from "./dom.js";
import { getErrorMessage } from "./format.js";
import { getLocation, reload } from "./navigation.js";
import { auditLogPage } from "./page-audit-log.js";
import { endpointPage, endpointsPage } from "./page-endpoints.js";
import { exportsPage } from "./page-exports.js";
import { jobPage } from "./page-job.js";
import { jobsPage } from "./page-jobs.js";
import { keysPage } from "./page-keys.js";
import { overviewPage } from "./page-overview.js";
import { rejectsPage } from "./page-rejects.js";
import { schedulesPage } from "./page-schedules.js";
import { submitPage } from "./page-submit.js";
import { tenantsPage } from "./page-tenants.js";
import { button, empty, heading, linkButton, panel } from "./widgets.js";

/**
 * Captured ids are interpolated into API paths, so the patterns must not match `/`, `.` or `%`.
 * @type {[RegExp, (context: import("./types.js").PageContext) => Promise<import("./dom.js").Child>][]}
 */
const ROUTES = [
  [/^\/$/, overviewPage],
  [/^\/jobs$/, jobsPage],
  [/^\/jobs\/(\w+)$/, jobPage],
  [/^\/submit$/, submitPage],
  [/^\/rejects$/, rejectsPage],
  [/^\/endpoints$/, endpointsPage],
  [/^\/endpoints\/([\w-]+)\/(\w+)$/, endpointPage],
  [/^\/exports$/, exportsPage],
  [/^\/schedules$/, schedulesPage],
  [/^\/tenants$/, tenantsPage],
  [/^\/keys$/, keysPage],
  [/^\/audit-log$/, auditLogPage],
];

let pageController = new AbortController();

export function abortCurrentPage() {
  pageController.abort();
  pageController = new AbortController();
}

/** @param {AbortSignal} signal */
async function renderPage(signal) {
  const { path, query } = getLocation();
  try {
    for (const [pattern, page] of ROUTES) {
      const match = pattern.exec(path);
      if (match) return await page({ ids: match.slice(1), query, signal });
    }
    throw new ApiError(404, { detail: "The console has no such page." });
  } catch (error) {
    if (!(error instanceof ApiError)) console.error(error);
    const isClientError = error instanceof ApiError && [400, 404].includes(error.status);
    const action = isClientError ? linkButton("Go to the overview", "/") : button("Try again", reload);
    const title = isClientError ? "Check the address" : "Something went wrong";
    return [heading("This page cannot be shown", null), panel(empty("alert", title, getErrorMessage(error), action))];
  }
}

/** @param {HTMLElement} main */
export async function showPage(main) {
  abortCurrentPage();
  const { signal } = pageController;
  main.setAttribute("aria-busy", "true");
  const content = await renderPage(signal);
  if (signal.aborted) return;
  setChildren(main, content).removeAttribute("aria-busy");
  document.title = `${main.querySelector("h1")?.firstChild?.textContent} · Jobspine`;
  main.focus({ preventScroll: true });
  window.scrollTo(0, 0);
}
