import { createIdempotencyKey, getConfig, getTenants, parseJson, send } from "./api.js";
import { h, setChildren } from "./dom.js";
import { formatJson, getErrorMessage } from "./format.js";
import { field, form, input, row, select, submitButton } from "./forms.js";
import { navigate } from "./navigation.js";
import { card, code, empty, heading, linkButton, padded, panel, textBlock } from "./widgets.js";

/**
 * Returns a placeholder value with the structure of `schema`, for the operator to edit.
 * @type {(schema: any) => unknown}
 */
function createSampleInput(schema) {
  const declaredValue = schema?.examples?.[0] ?? schema?.default ?? schema?.const ?? schema?.enum?.[0];
  if (declaredValue !== undefined) return declaredValue;
  switch ([schema?.type].flat()[0]) {
    case "string": return "";
    case "integer": case "number": return schema.minimum ?? 0;
    case "boolean": return false;
    case "array": return [createSampleInput(schema.items)];
    default: {
      /** @type {string[]} */
      const names = schema?.required ?? Object.keys(schema?.properties ?? {});
      return Object.fromEntries(names.map((name) => [name, createSampleInput(schema.properties?.[name])]));
    }
  }
}

/** @type {(label: string, text: string | undefined) => unknown} */
function parseJsonField(label, text) {
  try {
    return text === undefined ? undefined : parseJson(text);
  } catch (error) {
    throw new Error(`${label} is not JSON: ${getErrorMessage(error)}`);
  }
}

/** @param {import("./types.js").PageContext} context */
export async function submitPage({ query }) {
  const [tenants, { job_types: types }] = await Promise.all([getTenants(), getConfig()]);
  const title = heading("Submit a job", "It counts towards the tenant's spend. The tenant's limits do not apply.");
  if (!types.length) {
    return [title, panel(empty("submit", "No job types", ["Declare one, then run ", code("jobspine apply"), "."]))];
  }
  if (!tenants.length) {
    const add = linkButton("Add a tenant", "/tenants");
    return [title, panel(empty("tenants", "No tenants", "Every job belongs to one.", add))];
  }

  const names = types.map((it) => it.name);
  const type = select("job_type", names, names.find((name) => name === (query.job_type ?? "generation")));
  const [version, schemaView] = [select("schema_version", []), padded()];
  const editor = h("textarea", { name: "input", rows: 10, required: true, spellcheck: "false" });
  const getSchemas = () => types[type.selectedIndex].schemas;
  let sampleText = "";

  function showSchema() {
    const schema = getSchemas()[version.value];
    setChildren(schemaView, textBlock(null, formatJson(schema)));
    // Never overwrite text that the operator has edited.
    if (editor.value === sampleText || !editor.value) editor.value = sampleText = formatJson(createSampleInput(schema));
  }

  function showVersions() {
    const versions = Object.keys(getSchemas()).sort(new Intl.Collator("en", { numeric: true }).compare);
    setChildren(version, versions.map((name) => h("option", { selected: true }, name)));
    showSchema();
  }

  type.addEventListener("change", showVersions);
  version.addEventListener("change", showSchema);
  showVersions();

  // Resubmitting an unchanged form after a lost response reuses the key, so it creates no duplicate job.
  let key = createIdempotencyKey();
  const submission = form([
    row(
      field("Tenant", select("tenant", tenants.map((it) => it.tenant))),
      field("Job type", type),
      field("Version", version)),
    field("Input", editor, "JSON that matches the schema."),
    row(
      field("Metadata", input("metadata", { placeholder: "{\"ref\": 42}" }), "Optional JSON, returned with the job."),
      field("Webhook URL", input("webhook_url", { type: "url" }), "Optional. It is notified when the job ends.")),
  ], submitButton("Submit and follow"), async ({ tenant, ...values }) => {
    const body = {
      ...values, input: parseJsonField("Input", values.input), metadata: parseJsonField("Metadata", values.metadata),
    };
    navigate(`/jobs/${(await send("POST", `/tenants/${tenant}/jobs`, body, key)).job_id}`);
  });
  submission.addEventListener("input", () => (key = createIdempotencyKey()));
  return [title, h("div", { class: "split top" }, panel(padded(submission)), card("Input schema", null, schemaView))];
}
