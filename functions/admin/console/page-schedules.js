import { getConfig } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { formatDuration, formatJson } from "./format.js";
import { table } from "./table.js";
import { actions, button, code, empty, heading, link, panel, textBlock, time, twoLines } from "./widgets.js";

/** @typedef {import("./types.js").Schedule} Schedule */

/** @type {(schedule: Schedule) => void} */
const showInput = ({ name, input }) =>
  openDialog(`Input of ${name}`, (close) =>
    h("div", { class: "form" }, textBlock(null, formatJson(input)), actions(button("Close", close))));

/** @type {import("./table.js").Column<Schedule>[]} */
const COLUMNS = [
  ["Schedule", (it) => h("strong", {}, it.name)],
  ["When", (it) => twoLines(code(it.cron), it.tz)],
  ["Next (UTC)", ({ next_at: at }) => at && twoLines(time(at), `in ${formatDuration(Date.parse(at) - Date.now())}`)],
  ["Job type", (it) => link(it.job_type, "/jobs", { tenant: it.tenant, job_type: it.job_type })],
  ["Tenant", (it) => it.tenant],
  ["Catch-up", (it) => it.catch_up],
  ["Actions", (it) => button("Show input", () => showInput(it), "small"), "controls"],
];

export async function schedulesPage() {
  const { schedules } = await getConfig();
  const hint = ["Add a ", code("[schedules.NAME]"), " table there, then run ", code("jobspine apply"), "."];
  return [
    heading("Schedules", ["Jobs that start on a schedule. They are set in ", code("jobspine.toml"), "."]),
    panel(schedules.length ? table(COLUMNS, schedules) : empty("schedules", "No schedules", hint)),
  ];
}
