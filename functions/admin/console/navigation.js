// URL hash navigation, and views that refresh by polling.

import { appendQuery } from "./api.js";
import { h, refreshChildren } from "./dom.js";
import { getErrorMessage } from "./format.js";
import { banner } from "./widgets.js";

export function getLocation() {
  const [, path, search] = /^#?([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  return { path: path || "/", query: Object.fromEntries(new URLSearchParams(search)) };
}

export function reload() {
  window.dispatchEvent(new Event("hashchange"));
}

/**
 * @param {string} path
 * @param {import("./api.js").Query} [query]
 */
export function navigate(path, query) {
  const hash = `#${appendQuery(path, query)}`;
  if (location.hash === hash) reload();
  else location.hash = hash;
}

/**
 * Returns a view that polls `load` while the tab is visible, and renders again when the data changes.
 * @template Data
 * @param {AbortSignal} signal
 * @param {() => Promise<Data>} load
 * @param {(data: Data) => import("./dom.js").Child | Promise<import("./dom.js").Child>} render
 * @param {(data: Data) => number | null} getDelayMs Milliseconds until the next poll, or null to stop polling.
 */
export async function createPollingView(signal, load, render, getDelayMs) {
  const [errorContainer, view] = [h("div", { role: "alert" }), h("div", { class: "stack" })];
  let data = await load();
  refreshChildren(view, await render(data));

  async function poll() {
    for (let ms = getDelayMs(data); ms !== null; ms = getDelayMs(data)) {
      await new Promise((resolve) => setTimeout(resolve, Number(ms)));
      if (signal.aborted) return;
      if (document.hidden) continue;
      try {
        const latest = await load();
        if (JSON.stringify(latest) !== JSON.stringify(data)) refreshChildren(view, await render(latest));
        data = latest;
        refreshChildren(errorContainer);
      } catch (error) {
        if (!errorContainer.firstChild) {
          const reason = h("p", {}, getErrorMessage(error));
          refreshChildren(errorContainer, banner("warning", "This page is out of date", reason));
        }
      }
    }
  }

  poll();
  return [errorContainer, view];
}
