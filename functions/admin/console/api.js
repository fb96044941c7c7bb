// Signing in, and requests to the operator API.

const API_PREFIX = "/admin/v1";
const SESSION_PATH = "/admin/session";

let csrfToken = "";

/** Dispatches "expired" when the server rejects the session cookie. */
export const sessionEvents = new EventTarget();

export class ApiError extends Error {
  /**
   * @param {number} status The HTTP status, or 0 if there was no response.
   * @param {{detail?: string, pointer?: string, accepted?: string[]}} problem
   */
  constructor(status, { detail = `the server responded with ${status}`, pointer, accepted }) {
    super(`${pointer ? `${pointer}: ` : ""}${detail}${accepted ? ` (accepted: ${accepted.join(", ")})` : ""}`);
    this.status = status;
  }
}

/**
 * A JSON reviver that keeps a number's source text if a double would change it. Requires `JSON.rawJSON` support.
 * @param {string} _key
 * @param {unknown} value
 * @param {{source: string}} [context]
 */
function preserveNumberPrecision(_key, value, context) {
  const isChanged = typeof value === "number" && context && context.source !== String(value);
  return isChanged ? /** @type {any} */ (JSON).rawJSON(context.source) : value;
}

/** @type {(text: string) => any} */
export const parseJson = (text) => JSON.parse(text, preserveNumberPrecision);

/**
 * @param {string} method
 * @param {string} url
 * @param {unknown} [body]
 * @param {string} [idempotencyKey]
 * @returns {Promise<any>}
 */
async function sendRequest(method, url, body, idempotencyKey) {
  const headers = new Headers();
  if (method !== "GET") headers.set("x-csrf-token", csrfToken);
  if (body !== undefined) headers.set("content-type", "application/json");
  if (idempotencyKey) headers.set("idempotency-key", idempotencyKey);
  const response = await fetch(url, { method, headers, body: JSON.stringify(body), cache: "no-store" }).catch(() => {
    throw new ApiError(0, { detail: "Jobspine did not respond. Check that it is running, then try again." });
  });
  if (response.ok) return response.status === 204 ? null : parseJson(await response.text());
  if (response.status === 401 && url !== SESSION_PATH) sessionEvents.dispatchEvent(new Event("expired"));
  // Signing in again in another tab replaces the cookie and the CSRF token, so retry with the new token.
  const sentToken = headers.get("x-csrf-token");
  if (response.status === 403 && sentToken !== null && (await resumeSession()) && sentToken !== csrfToken) {
    return sendRequest(method, url, body, idempotencyKey);
  }
  throw new ApiError(response.status, await response.json().catch(() => ({})));
}

/** @typedef {Record<string, string | number | null | undefined>} Query */

/** @type {(path: string, query?: Query) => string} */
export function appendQuery(path, query = {}) {
  const parameters = Object.entries(query).filter(([, value]) => value);
  return parameters.length
    ? `${path}?${new URLSearchParams(parameters.map(([name, value]) => [name, String(value)]))}`
    : path;
}

/** @type {(path: string, query?: Query) => Promise<any>} */
export const get = (path, query) => sendRequest("GET", appendQuery(API_PREFIX + path, query));

/** @type {(method: string, path: string, body?: unknown, idempotencyKey?: string) => Promise<any>} */
export const send = (method, path, body, idempotencyKey) =>
  sendRequest(method, API_PREFIX + path, body, idempotencyKey);

/** @type {(path: string) => string} */
export const getApiUrl = (path) => API_PREFIX + path;

/**
 * Returns every item of a list, whose pages are limited by bytes.
 * @param {string} path
 * @returns {Promise<any[]>}
 */
export async function getAllPages(path) {
  const pages = [await get(path)];
  for (let cursor = pages[0].next_cursor; cursor; cursor = pages[pages.length - 1].next_cursor) {
    pages.push(await get(path, { cursor }));
  }
  return pages.flatMap((page) => page.data);
}

/**
 * Repeats the POST with each `next_cursor` until it is null, and returns all responses.
 * @param {string} path
 * @param {object} body
 * @param {string} [idempotencyKey]
 * @returns {Promise<any[]>}
 */
export async function postAllPages(path, body, idempotencyKey) {
  const responses = [await send("POST", path, body, idempotencyKey)];
  for (let cursor = responses[0].next_cursor; cursor; cursor = responses[responses.length - 1].next_cursor) {
    responses.push(await send("POST", path, { ...body, cursor }, idempotencyKey));
  }
  return responses;
}

export const createIdempotencyKey = () => `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;

/** @type {() => Promise<import("./types.js").Tenant[]>} */
export const getTenants = () => getAllPages("/tenants");

/** @type {() => Promise<import("./types.js").Config>} */
export const getConfig = () => get("/config");

/** @param {string} key */
export async function signIn(key) {
  csrfToken = (await sendRequest("POST", SESSION_PATH, { key })).csrf_token;
}

/** Refreshes the CSRF token. Returns false if the browser has no valid session. */
export async function resumeSession() {
  try {
    csrfToken = (await sendRequest("GET", SESSION_PATH)).csrf_token;
    return true;
  } catch (error) {
    if (error instanceof ApiError && error.status === 401) return false;
    throw error;
  }
}

export async function signOut() {
  if (await resumeSession()) await sendRequest("DELETE", SESSION_PATH);
  csrfToken = "";
}
