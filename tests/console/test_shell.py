"""Signing in, navigation, and checks that apply to every page."""

import json
import re

from helpers import (
    assert_fits_mobile_viewport,
    click_button,
    get_rows,
    get_title,
    open_page,
    sign_in,
)
from playwright.sync_api import expect

PAGES = ["Overview", "Jobs", "Submit a job", "Rejects", "Endpoints", "Exports", "Schedules", "Tenants", "Keys"]
PAGES += ["Audit log"]


def test_sign_in_requires_admin_key_and_writes_require_csrf_token(page, stack):
    key = stack.create_key("acme")
    page.goto(f"/admin#key={key}")
    expect(page.get_by_text("That is not the admin key")).to_be_visible()
    assert key not in page.url
    page.get_by_label("Admin key").fill(key)
    click_button(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("That is not the admin key")
    assert page.context.cookies() == []
    for path, methods in page.request.get("/admin/v1/openapi.json").json()["paths"].items():
        for method in methods:
            assert stack.call(key, method.upper(), re.sub("{.*?}", "x", path))[0] == 401, (method, path)

    sign_in(page, stack)
    assert stack.admin_key not in page.url
    assert page.evaluate("document.cookie + JSON.stringify([localStorage, sessionStorage])") == "[{},{}]"
    write_script = (
        "headers => fetch('/admin/v1/tenants/forged', {method: 'PUT', headers, body: '{}'}).then(it => it.status)"
    )
    assert [page.evaluate(write_script, headers) for headers in ({}, {"x-csrf-token": "wrong"})] == [403, 403]
    assert "forged" not in json.dumps(stack.call_admin("GET", "/tenants"))

    page.reload()
    open_page(page, "Tenants")
    # Signing in from another tab invalidates this tab's CSRF token.
    page.request.post("/admin/session", data={"key": stack.admin_key})
    click_button(get_rows(page).first, "Edit limits")
    click_button(page, "Save")
    expect(page.get_by_role("status")).to_contain_text("Saved")
    click_button(page, "Sign out")
    expect(get_title(page)).to_contain_text("Sign in")
    assert page.request.get("/admin/v1/overview").status == 401

    sign_in(page, stack)
    page.context.clear_cookies()
    page.get_by_role("link", name="Keys").click()
    expect(page.get_by_text("You were signed out")).to_be_visible()
    page.get_by_label("Admin key").fill(stack.admin_key)
    click_button(page, "Sign in")
    expect(get_title(page)).to_have_text("Keys")


def test_every_page_renders_for_empty_stack(page, stack):
    sign_in(page, stack)
    expected_text = {"Overview": "Nothing spent", "Submit a job": "Input schema", "Schedules": "Europe/Berlin"}
    expected_text |= {"Tenants": "demo", "Keys": "demo", "Audit log": "Operator changes"}
    for name in PAGES:
        open_page(page, name)
        expect(page.get_by_role("main")).to_contain_text(expected_text.get(name, f"No {name.lower()}"))
        assert_fits_mobile_viewport(page)
    page.goto(f"/admin#/jobs/job_{'0' * 32}")
    expect(get_title(page)).to_have_text("This page cannot be shown")
    page.set_viewport_size({"width": 390, "height": 844})
    click_button(page, "Menu")
    click_button(page, "Switch theme")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    click_button(page, "Menu")
    open_page(page, "Jobs")
    expect(page.get_by_role("navigation", name="Pages")).to_be_hidden()


def test_filters_send_only_declared_query_parameters(page, stack):
    """The `page` fixture compares each request's query parameters with the OpenAPI document."""
    key_id = stack.call_admin("POST", "/keys", {"tenant": "acme"})["key_id"]
    common_query = "tenant=acme&since=2020-01-01T00:00:00Z&until=2099-01-01T00:00:00Z&undeclared=1"
    sign_in(page, stack)
    for path, query, expected_title in [
        ("jobs", f"job_type=nap&status=failed&failure_code=JOB_STOPPED&id={key_id}", "Jobs"),
        ("rejects", "code=GATE_AUTH&view=log", "Rejects"),
        ("endpoints", "", "Endpoints"),
        ("exports", "", "Exports"),
        ("audit-log", "", "Audit log"),
        ("", "days=30", "Overview"),
    ]:
        page.goto(f"/admin#/{path}?{common_query}&{query}")
        expect(get_title(page)).to_contain_text(expected_title)
