import { getAllPages, getTenants, send } from "./api.js";
import { openDialog, openFormDialog, showToast } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, pluralize } from "./format.js";
import { field, select } from "./forms.js";
import { reload } from "./navigation.js";
import { table } from "./table.js";
import {
  actions, badge, banner, button, code, empty, heading, link, linkButton, panel, textBlock, time, twoLines,
} from "./widgets.js";

/** @typedef {import("./types.js").Key} Key */

/** @type {(label: string, text: string) => HTMLElement} */
function renderSecret(label, text) {
  const block = textBlock(label, text);
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // If the browser denies clipboard access, select the text so that the operator can copy it.
      getSelection()?.selectAllChildren(block.getElementsByTagName("pre")[0]);
    }
  });
  return h("div", { class: "secret" }, block, copy);
}

/** @param {string[]} tenantIds */
function openCreateKeyDialog(tenantIds) {
  openFormDialog({ title: "New key", action: "Make key" }, [
    field("Tenant", select("tenant", tenantIds)),
    field("Signing", select("signing", [["", "Default"], ["signed", "Signed"], ["unsigned", "Unsigned"]]),
      "A signed key must sign every write request with its adapter secret. The default is signed if all of the " +
      "tenant's active keys are signed, or if a signed key was revoked and no key has been created since."),
  ], async ({ tenant, signing }) => {
    // If `signed` is omitted, the server applies the default, so a replacement for a signed key is also signed.
    const created = await send("POST", "/keys", signing ? { tenant, signed: signing === "signed" } : { tenant });
    openDialog(`A key for ${tenant}`, (close) => h("div", { class: "form" },
      banner("warning", "Copy it now. It is not shown again."),
      h("p", {}, created.signed
        ? "This key is signed: every POST, PATCH and DELETE needs a signature made with the adapter secret."
        : "This key is unsigned: its requests need no signature."),
      renderSecret("Key", created.key),
      created.adapter_secret && renderSecret("Adapter secret", created.adapter_secret),
      actions(button("Done", close, "primary"))));
    reload();
  });
}

/** @type {(key: Key, revoked: import("./types.js").RevokedKey) => void} */
function showDisabledEndpoints({ key_id: id, tenant }, { disabled_endpoints: endpoints, disabled_count: count }) {
  openDialog("Key revoked", (close) => h("div", { class: "form" },
    banner("warning", `Disabled ${pluralize(count, "endpoint")}`,
      h("p", {}, "Revoking ", code(id), " disabled the endpoints that it created or changed."),
      count > endpoints.length && h("p", {}, `This list has ${formatCount(endpoints.length)} of them. `,
        link("The tenant's endpoints", "/endpoints", { tenant }), " include them all.")),
    endpoints.map((it) => twoLines(link(code(it.endpoint_id), `/endpoints/${tenant}/${it.endpoint_id}`), it.url)),
    h("p", {}, "The tenant can check each URL, enable the endpoint with ", code("POST /v1/endpoints/{id}/enable"),
      " and replay the events that it missed."),
    actions(button("Done", close, "primary"))));
}

/** @param {Key} key */
function confirmRevoke(key) {
  const { key_id: id, tenant } = key;
  const warning = [
    h("p", {}, code(id), ` of ${tenant} stops working within 15 seconds. This cannot be undone.`),
    h("p", {}, "Every endpoint that this key created or changed is disabled until the tenant enables it again."),
  ];
  openFormDialog({ title: "Revoke this key?", action: "Revoke key", isDangerous: true }, warning, async () => {
    // The response is 204, with no body, if no endpoint was disabled.
    const response = await send("DELETE", `/keys/${id}`);
    if (response) showDisabledEndpoints(key, response);
    else showToast(`Revoked ${id}. No endpoint was disabled.`);
    reload();
  });
}

/** @type {import("./table.js").Column<Key>[]} */
const COLUMNS = [
  ["Key", (it) => link(code(it.key_id), "/jobs", { key_id: it.key_id }), "wide"],
  ["Tenant", (it) => it.tenant],
  ["Status", (it) => twoLines(badge(it.revoked_at ? "revoked" : "active"), time(it.revoked_at))],
  ["Write requests", (it) => (it.signed ? "Signed" : "Unsigned")],
  ["Created (UTC)", (it) => time(it.created_at)],
  ["Actions", (it) => !it.revoked_at && button("Revoke", () => confirmRevoke(it), "small"), "controls"],
];

export async function keysPage() {
  const [tenants, keys] = await Promise.all([getTenants(), getAllPages("/keys")]);
  const emptyState = empty("keys", "No keys yet", "A key lets one tenant submit jobs and read its own results.",
    tenants.length === 0 && linkButton("Add a tenant first", "/tenants"));
  return [
    heading("Keys", "Tenants' API keys. Only their hashes are stored.",
      tenants.length > 0 && button("New key", () => openCreateKeyDialog(tenants.map((it) => it.tenant)), "primary")),
    panel(keys.length ? table(COLUMNS, keys) : emptyState),
  ];
}
