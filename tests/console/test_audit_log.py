"""The Audit log page."""

from helpers import (
    assert_fits_mobile_viewport,
    assert_rendered_as_text,
    click_button,
    format_time_input,
    get_rows,
    open_page,
    sign_in,
)
from playwright.sync_api import expect


def test_audit_log_pages_filters_and_exports(page, stack):
    for index in range(55):
        stack.call_admin("PUT", f"/tenants/tenant-{index}", {})
    event = {"tenant": "demo", "topic": "<img/class=injected>", "payload": {}, "event_id": "<b/class=injected>"}
    stack.call_admin("POST", "/events", event)
    record_count = len(stack.call_admin("GET", "/audit-log?limit=200")["data"])
    sign_in(page, stack)
    open_page(page, "Audit log")
    expect(get_rows(page)).to_have_count(50)
    assert_rendered_as_text(get_rows(page).first, "publish_event", "tenant=demo", "class=injected>")
    expect(get_rows(page).nth(1)).to_contain_text("set_tenanttenant=tenant-54")
    assert_fits_mobile_viewport(page)

    page.get_by_label("Since (UTC)").fill(format_time_input(hours=-1))
    page.get_by_label("Until (UTC)").fill(format_time_input(hours=1))
    click_button(page, "Search")
    expect(page.get_by_role("link", name="Clear")).to_be_visible()
    click_button(page, "Load more")
    expect(get_rows(page)).to_have_count(record_count)
    expect(page.get_by_role("button", name="Load more")).to_have_count(0)
    for label, hours in [("Since (UTC)", 1), ("Until (UTC)", -1)]:
        page.get_by_role("link", name="Clear").click()
        expect(get_rows(page)).to_have_count(50)
        page.get_by_label(label).fill(format_time_input(hours=hours))
        click_button(page, "Search")
        expect(page.get_by_text("No audit record matches")).to_be_visible()

    open_page(page, "Exports")
    click_button(page, "New export")
    page.get_by_label("Source").select_option("audit_log")
    expect(page.get_by_label("Tenant", exact=True)).to_be_disabled()
    click_button(page, "Start export")
    with page.expect_download() as download:
        page.get_by_role("link", name="part-0.csv").click()
    csv_text = download.value.path().read_text()
    assert csv_text.splitlines()[0] == "ts_utc,action,target,source_ip"
    assert "tenant=tenant-54" in csv_text
