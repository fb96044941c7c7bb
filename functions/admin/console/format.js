// Formats values for display.

export const DAY_MS = 86400000;

/** @type {(value: number) => string} */
export const formatCount = (value) => value.toLocaleString("en-US");

/** @type {(value: number, noun: string) => string} */
export const pluralize = (value, noun) => `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;

/**
 * Formats a decimal string without converting it to a float, so no digit is lost.
 * @param {string} amount
 */
export function formatUsd(amount) {
  const [whole, fraction = ""] = amount.split(".");
  return `$${whole.replace(/\B(?=(\d{3})+$)/g, ",")}.${fraction.replace(/0+$/, "").padEnd(2, "0")}`;
}

/**
 * Formats the number's JSON text, because `parseJson` returns a raw JSON object if a double would change it.
 * @param {unknown} units
 */
export const formatUnits = (units) =>
  new Intl.NumberFormat("en-US", { maximumFractionDigits: 6 }).format(/** @type {any} */ (JSON.stringify(units)));

/** @param {number} ms */
export function formatDuration(ms) {
  const seconds = Math.floor(ms / 1000);
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  if (seconds < 10) return `${(ms / 1000).toFixed(1)} s`;
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return ms < 2 * DAY_MS ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(ms / DAY_MS)} days`;
}

/** @type {(from: string, to: string) => string} */
export const formatElapsed = (from, to) => formatDuration(Date.parse(to) - Date.parse(from));

/** @type {(time: string) => string} */
export const formatTimestamp = (time) => time.slice(0, 19).replace("T", " ");

/** @type {(day: string) => string} */
export const formatDay = (day) =>
  new Date(day).toLocaleDateString("en-US", { month: "short", day: "numeric", timeZone: "UTC" });

/** @type {(value: unknown) => string} */
export const formatJson = (value) => JSON.stringify(value, null, 2);

/** @type {(error: unknown) => string} */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error));
