"""The Overview page's waits."""

import re
from datetime import datetime, timedelta

from conftest import wait_until
from helpers import (
    assert_fits_mobile_viewport,
    assert_rendered_as_text,
    build_xss_payload,
    get_region,
    get_rows,
    get_title,
    sign_in,
)
from playwright.sync_api import expect

RESOURCE_NAMES = {
    "job_slot": "Job slot",
    "memory": "Worker memory",
    "socket": "Socket",
    "call_slot": "Model call slot",
    "provider_quota": "Provider quota",
    "service_rate": "Service rate limit",
    "monthly_budget": "Monthly budget",
}


def test_wait_for_call_slot_is_shown_until_it_ends(page, stack, mock):
    def list_waited_resources():
        return [wait["resource"] for wait in stack.call_admin("GET", "/overview")["waits"]]

    sign_in(page, stack)
    waits = get_region(page, "Waits")
    expect(waits).to_contain_text("Nothing is waiting")

    # The merge step's model has one call slot in each of the two containers.
    key = stack.create_key("acme")
    job_ids = [stack.submit(key, "summary", ["held"]) for _ in range(5)]
    wait_until(lambda: "call_slot" in list_waited_resources())
    page.reload()
    row = get_rows(waits).filter(has_text="Model call slot")
    expect(row.get_by_role("cell")).to_have_text(
        ["acme", "Model call slotmock-large", re.compile("^[1-4]$"), re.compile(r"^[\d.]+ s$")]
    )
    row.get_by_role("link", name="acme").click()
    expect(get_title(page)).to_have_text("Jobs")
    expect(get_rows(page)).to_have_count(len(job_ids))

    mock.calls_released.set()
    wait_until(lambda: not list_waited_resources())
    page.go_back()
    expect(waits).to_contain_text("Nothing is waiting")


def test_every_resource_is_named_and_shorter_waits_are_collapsed(page, stack):
    schemas = page.request.get("/admin/v1/openapi.json").json()["components"]["schemas"]
    variants = schemas["Resource"]["oneOf"]
    assert {name for variant in variants for name in variant.get("enum") or [variant["const"]]} == set(RESOURCE_NAMES)

    overview, target = stack.call_admin("GET", "/overview"), build_xss_payload("target")
    now = datetime.fromisoformat(overview["now"])
    overview["waits"] = [
        {
            "resource": resource,
            "target": target if resource == "provider_quota" else None,
            "tenant": f"tenant-{index}",
            "count": 1200 + index,
            "since": (now - timedelta(minutes=30 - index)).isoformat(),
        }
        for index, resource in enumerate([*RESOURCE_NAMES] * 2)
    ]
    page.route("**/admin/v1/overview", lambda route: route.fulfill(json=overview))
    sign_in(page, stack)
    waits = get_region(page, "Waits")
    visible_rows = get_rows(waits).filter(visible=True)
    expect(visible_rows).to_have_count(10)
    expect(visible_rows.nth(0).get_by_role("cell")).to_have_text(["tenant-0", "Job slot", "1,200+", "30 min"])
    expect(visible_rows.nth(1).get_by_role("cell")).to_have_text(["tenant-1", "Worker memory", "1,201", "29 min"])
    waits.get_by_text("Shorter waits").click()
    expect(visible_rows).to_contain_text([*RESOURCE_NAMES.values()] * 2)
    assert_rendered_as_text(waits, target)
    assert_fits_mobile_viewport(page)
