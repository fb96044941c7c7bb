// Static and paginated tables. On a narrow screen each row becomes a labelled block.

import { h, setChildren } from "./dom.js";
import { getErrorMessage } from "./format.js";
import { button, muted } from "./widgets.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * The header text, a function that renders a row's cell, and an optional CSS class for the header and cells.
 * @template Row
 * @typedef {[string, (row: Row) => Child, ("number" | "wide" | "controls")?]} Column
 */

/** A search can return an empty page with a cursor. At most this many are fetched before "Load more" is needed. */
const MAX_EMPTY_PAGES = 5;

/** @type {<Row>(columns: Column<Row>[], row: Row) => HTMLElement} */
const tableRow = (columns, row) =>
  h("tr", {}, columns.map(([title, cell, kind = ""]) => {
    const content = cell(row) ?? null;
    const attributes = { class: content === null ? `${kind} blank` : kind, "data-label": title };
    return h("td", attributes, h("div", {}, content ?? muted("–")));
  }));

/** @type {<Row>(columns: Column<Row>[], rows: Row[]) => HTMLElement} */
export function table(columns, rows) {
  const titles = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, h("span", {}, title)));
  const body = h("tbody", {}, rows.map((row) => tableRow(columns, row)));
  return h("div", { class: "table" }, h("table", {}, h("thead", {}, h("tr", {}, titles)), body));
}

/**
 * @template Row
 * @param {Column<Row>[]} columns
 * @param {(cursor?: string) => Promise<import("./types.js").List<Row>>} load
 * @param {Child} emptyState Shown only if there are no rows and no further pages.
 */
export async function pagedTable(columns, load, emptyState) {
  const [rows, footer] = [table(columns, []), h("footer", { class: "more" })];
  const [root, body] = [h("div", {}, rows, footer), rows.getElementsByTagName("tbody")[0]];
  const note = h("span", { class: "muted", role: "status" });
  /** @type {string | undefined} */
  let cursor;
  let isLoading = false;

  async function appendNextPage() {
    const previousRowCount = body.rows.length;
    for (let pages = 0; pages < MAX_EMPTY_PAGES; pages++) {
      const page = await load(cursor);
      cursor = page.next_cursor ?? undefined;
      body.append(...page.data.map((row) => tableRow(columns, row)));
      if (page.data.length || !cursor) break;
    }
    rows.hidden = !body.rows.length;
    note.textContent =
      body.rows.length === previousRowCount ? "No matches in these pages. Older records may match." : "";
    if (!cursor) footer.remove();
    if (!cursor && rows.hidden) setChildren(root, emptyState);
    return body.rows[previousRowCount];
  }

  async function loadMore() {
    if (isLoading) return;
    isLoading = true;
    try {
      const firstNewRow = await appendNextPage();
      firstNewRow?.setAttribute("tabindex", "-1");
      firstNewRow?.focus();
    } catch (error) {
      note.textContent = getErrorMessage(error);
    }
    isLoading = false;
  }

  setChildren(footer, note, button("Load more", loadMore));
  await appendNextPage();
  return root;
}
