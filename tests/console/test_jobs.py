"""The Jobs page: search and bulk actions."""

import json
import re

from conftest import wait_until
from helpers import (
    click_button,
    get_region,
    get_rows,
    open_page,
    sign_in,
)
from playwright.sync_api import expect


def test_search_continues_after_empty_page_with_cursor(page, stack):
    stack.submit(stack.create_key("acme"), "nap", ["zzz"])
    # The API returns an empty page with a cursor only after reading hundreds of jobs that do not match.
    empty_pages = [{"data": [], "next_cursor": "more"}] * 6

    def handle_search(route):
        route.fulfill(json=empty_pages.pop() if empty_pages else stack.call_admin("GET", "/jobs"))

    sign_in(page, stack)
    page.route(re.compile(r"/admin/v1/jobs\?"), handle_search)
    open_page(page, "Jobs")
    expect(page.get_by_text("Older records may match")).to_be_visible()
    click_button(page, "Load more")
    expect(get_rows(page)).to_be_focused()
    expect(page.get_by_role("button", name="Load more")).to_have_count(0)


def test_repeated_bulk_rerun_reports_already_rerun(page, stack):
    key = stack.create_key("acme")
    stack.run_job(key, ["first"])
    sign_in(page, stack)
    page.goto("/admin#/jobs?tenant=acme")
    click_button(page, "Rerun matching")
    click_button(page, "Rerun 1 job")
    expect(page.get_by_role("status")).to_have_text("Reran 1 job.")
    wait_until(lambda: len(stack.call_admin("GET", "/jobs?status=completed")["data"]) == 2)
    click_button(page, "Rerun matching")
    expect(page.get_by_role("status")).to_have_text("No job to rerun. Omitted 2 as already rerun.")

    stack.run_job(key, ["second"])
    click_button(page, "Rerun matching")
    expect(page.get_by_role("dialog")).to_contain_text("Omitted 2 as already rerun.")
    click_button(page, "Rerun 1 job")
    expect(page.get_by_role("status")).to_have_text("Reran 1 job. Omitted 2 as already rerun.")


def test_rerun_continues_after_empty_page_with_cursor(page, stack):
    job_id = stack.run_job(stack.create_key("acme"), ["fine"])
    idempotency_keys = []

    # The API returns empty pages only while it links the reruns of an upgraded stack.
    def handle_rerun(route):
        body = route.request.post_data_json
        idempotency_keys.append(route.request.headers.get("idempotency-key"))
        if body.pop("cursor", None):
            route.continue_(post_data=json.dumps(body))
        else:
            route.fulfill(json={"matched": 0, "already_rerun": 0, "jobs": [], "next_cursor": "more"})

    sign_in(page, stack)
    page.route("**/admin/v1/jobs/rerun", handle_rerun)
    page.goto("/admin#/jobs?tenant=acme")
    click_button(page, "Rerun matching")
    expect(page.get_by_role("dialog", name="Rerun 1 job?")).to_be_visible()
    click_button(page, "Cancel")
    get_rows(page).get_by_role("link").click()
    click_button(page, "Rerun")
    click_button(page, "Rerun job")
    expect(get_region(page, "Details")).to_contain_text(f"Rerun of{job_id[:14]}")
    assert idempotency_keys[-1] is not None and idempotency_keys[-1] == idempotency_keys[-2]


def test_search_by_idempotency_key_requires_tenant(page, stack):
    key, idempotency_key = stack.create_key("acme"), "order/7?a=b&c+d"
    job_id = stack.submit(key, "nap", ["zzz"], idempotency_key)
    stack.submit(key, "nap", ["zzz"], "order/8")
    stack.submit(stack.create_key("globex"), "nap", ["zzz"], idempotency_key)
    sign_in(page, stack)
    open_page(page, "Jobs")
    page.get_by_label("Idempotency key").fill(idempotency_key)
    click_button(page, "Search")
    tenant_select = page.get_by_label("Tenant", exact=True)
    expect(tenant_select).to_have_js_property("validationMessage", "Select a tenant to search by idempotency key.")
    assert "idempotency_key" not in page.url
    tenant_select.select_option("acme")
    click_button(page, "Search")
    expect(get_rows(page)).to_have_count(1)
    expect(get_rows(page)).to_contain_text(job_id[:14])
    expect(page.get_by_label("Idempotency key")).to_have_value(idempotency_key)
    expect(page.get_by_role("button", name=re.compile("matching"))).to_have_count(0)
    page.get_by_label("Idempotency key").fill("unused")
    click_button(page, "Search")
    expect(page.get_by_text("No job matches")).to_be_visible()
