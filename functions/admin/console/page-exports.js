import { createIdempotencyKey, get, getConfig, getTenants, send } from "./api.js";
import { openFormDialog } from "./dialog.js";
import { h, setChildren } from "./dom.js";
import { checkbox, field, input, row, select, timeInput } from "./forms.js";
import { navigate } from "./navigation.js";
import { JOB_COLUMNS } from "./page-jobs.js";
import { pagedTable } from "./table.js";
import { button, empty, heading, panel } from "./widgets.js";

/** @type {(sources: import("./types.js").Config["export_sources"], tenantIds: string[]) => void} */
function openExportDialog(sources, tenantIds) {
  const [source, tenant] = [select("source", sources.map((it) => it.name)), select("tenant", tenantIds)];
  const columns = h("fieldset");
  const getSelectedSource = () => sources[source.selectedIndex];
  function showSource() {
    tenant.disabled = !getSelectedSource().scoped;
    setChildren(columns, h("legend", {}, "Columns"),
      getSelectedSource().columns.map((name) => checkbox(`column:${name}`, name, true)));
  }
  source.addEventListener("change", showSource);
  showSource();

  const key = createIdempotencyKey();
  openFormDialog({ title: "New export", action: "Start export" }, [
    row(field("Source", source), field("Tenant", tenant)),
    row(field("Since (UTC)", timeInput("since")), field("Until (UTC)", timeInput("until"))),
    row(
      field("Format", select("format", [["csv", "CSV"], ["ndjson", "NDJSON"]])),
      field("Rows in a part", input("batch", { type: "number", min: 1, max: 100000, value: 1000, required: true }))),
    columns,
  ], async (values) => {
    const { format, since, until } = values;
    const body = {
      source: values.source, tenant: values.tenant, format, since, until, batch: Number(values.batch),
      columns: getSelectedSource().columns.filter((name) => values[`column:${name}`]),
    };
    navigate(`/jobs/${(await send("POST", "/exports", body, key)).job_id}`);
  });
}

export async function exportsPage() {
  const emptyState = empty("exports", "No exports yet",
    "An export writes a source's rows as CSV or NDJSON, in parts.");
  const columns = JOB_COLUMNS.filter(([title]) => title !== "Type" && title !== "Tenant");
  columns.splice(2, 0, ["Started by", (it) => (it.tenant === "~operator" ? "The operator" : it.tenant)]);
  const [tenants, { export_sources: sources }, list] = await Promise.all([
    getTenants(), getConfig(), pagedTable(columns, (cursor) => get("/exports", { cursor }), emptyState),
  ]);
  return [
    heading("Exports", "Yours and your tenants'. Open one to download its parts.",
      button("New export", () => openExportDialog(sources, tenants.map((it) => it.tenant)), "primary")),
    panel(list),
  ];
}
