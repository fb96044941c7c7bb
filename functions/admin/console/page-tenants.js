import { get, getTenants, send } from "./api.js";
import { track } from "./chart.js";
import { openFormDialog, showToast } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, formatUsd } from "./format.js";
import { checkbox, field, input, row } from "./forms.js";
import { reload } from "./navigation.js";
import { table } from "./table.js";
import { badge, button, empty, heading, link, muted, panel, twoLines } from "./widgets.js";

/** @typedef {import("./types.js").Tenant} Tenant */
/** @typedef {import("./types.js").UsageRow} UsageRow */

/**
 * @param {Tenant[]} tenants
 * @param {Tenant} [tenant] Undefined when creating a tenant.
 */
function openTenantDialog(tenants, tenant) {
  const id = input("id", { required: true, pattern: "[A-Za-z0-9_\\-]{1,64}" });
  const rate = input("rate", { type: "number", min: 1, value: tenant?.rate_per_s, placeholder: "Default" });
  const backlog = input("backlog", { type: "number", min: 0, value: tenant?.max_backlog, placeholder: "No limit" });
  // A text input, because a number input would convert the amount to a float.
  const budget = input("budget", {
    inputmode: "decimal", pattern: "\\d+(\\.\\d+)?", value: tenant?.monthly_budget_usd, placeholder: "No limit",
  });
  const title = tenant ? `Limits of ${tenant.tenant}` : "New tenant";
  openFormDialog({ title, action: tenant ? "Save" : "Add tenant" }, [
    !tenant && field("Tenant id", id, "Up to 64 letters, digits, hyphens and underscores."),
    row(
      field("Requests a second", rate),
      field("Backlog limit (jobs)", backlog)),
    field("Monthly budget (USD)", budget, "Once it is spent, new jobs are rejected until the next month."),
    checkbox("suspended", "Suspended: reject all of its keys", tenant?.suspended),
  ], async (values) => {
    const name = tenant?.tenant ?? values.id;
    if (!tenant && tenants.some((it) => it.tenant === name)) throw new Error(`There is already a tenant ${name}.`);
    await send("PUT", `/tenants/${name}`, {
      rate_per_s: values.rate ? Number(values.rate) : null,
      max_backlog: values.backlog ? Number(values.backlog) : null,
      monthly_budget_usd: values.budget ?? null,
      suspended: Boolean(values.suspended),
    });
    showToast(`Saved ${name}.`);
    reload();
  });
}

/** @type {(tenant: Tenant, usage: UsageRow | undefined) => import("./dom.js").Child} */
function renderMonthlyBudget({ monthly_budget_usd: budget }, usage) {
  if (!budget) return muted("No limit");
  const spent = Number(usage?.cost_usd ?? 0) + Number(usage?.unknown_max_usd ?? 0);
  const usedFraction = spent >= Number(budget) ? 1 : spent / Number(budget);
  return [formatUsd(budget), track({ from: 0, to: usedFraction, tone: usedFraction === 1 ? "error" : "accent" })];
}

export async function tenantsPage() {
  /** @type {[Tenant[], import("./types.js").Usage]} */
  const [tenants, { data }] = await Promise.all([getTenants(), get("/usage", { group_by: "tenant" })]);
  const usageByTenant = new Map(data.map((it) => [it.tenant, it]));
  const renderSpend = (/** @type {UsageRow | undefined} */ usage) =>
    twoLines(formatUsd(usage?.cost_usd ?? "0"),
      usage?.unknown_calls ? `+ up to ${formatUsd(usage.unknown_max_usd)}` : null);
  const emptyState = empty("tenants", "No tenants yet", "Add one for each customer, then make it a key.");
  return [
    heading("Tenants", "Your customers, their limits, and what they have used this month.",
      button("New tenant", () => openTenantDialog(tenants), "primary")),
    panel(tenants.length === 0 ? emptyState : table([
      ["Tenant", (it) => h("strong", {}, link(it.tenant, "/jobs", { tenant: it.tenant }))],
      ["Status", (it) => badge(it.suspended ? "suspended" : "active")],
      ["Rate", (it) => `${formatCount(it.rate_per_s)}/s`, "number"],
      ["Backlog limit", (it) => (it.max_backlog === null ? muted("No limit") : formatCount(it.max_backlog)), "number"],
      ["Jobs ended", (it) => formatCount(usageByTenant.get(it.tenant)?.jobs ?? 0), "number"],
      ["Spend", (it) => renderSpend(usageByTenant.get(it.tenant)), "number"],
      ["Monthly budget", (it) => renderMonthlyBudget(it, usageByTenant.get(it.tenant)), "number"],
      ["Actions", (it) => button("Edit limits", () => openTenantDialog(tenants, it), "small"), "controls"],
    ], tenants)),
  ];
}
