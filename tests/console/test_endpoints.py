"""The Endpoints and Rejects pages."""

from conftest import wait_until
from helpers import (
    assert_fits_mobile_viewport,
    assert_rendered_as_text,
    build_xss_payload,
    click_button,
    create_endpoint,
    get_region,
    get_rows,
    get_title,
    open_page,
    sign_in,
)
from playwright.sync_api import expect


def test_rejects_and_endpoints(page, stack, mock):
    key = stack.create_key("acme")
    invalid_body = {"job_type": "summary", "schema_version": "1", "input": {}, "<img class=injected>": 1}
    assert [stack.call(key, "POST", "/v1/jobs", invalid_body)[0] for _ in range(3)] == [400] * 3
    # A topic cannot contain a space, and a header name cannot contain an angle bracket.
    topic, header = "<img/class=injected>", "x-&lt'`"
    endpoint = {"url": f"{mock.url}/hook?{build_xss_payload('url')}", "topics": [topic], "headers": {header: "secret"}}
    assert (
        stack.call(key, "POST", "/v1/endpoints", {**endpoint, "headers": {build_xss_payload("header"): "1"}})[0] == 400
    )
    endpoint_id = stack.call(key, "POST", "/v1/endpoints", endpoint)[1]["endpoint_id"]
    mock.webhook_status = 400
    stack.call_admin(
        "POST", "/events", {"tenant": "acme", "topic": topic, "payload": {}, "event_id": "<b/class=injected>"}
    )

    def count_attempts():
        return len(stack.call_admin("GET", f"/tenants/acme/endpoints/{endpoint_id}/attempts")["data"])

    wait_until(count_attempts)
    wait_until(lambda: any(group["count"] == 3 for group in stack.call_admin("GET", "/rejects?grouped=true")["data"]))
    sign_in(page, stack)
    open_page(page, "Rejects")
    assert_rendered_as_text(get_rows(page).first, "3GATE_STRUCTUREacme", "/<img class=injected>")
    assert_fits_mobile_viewport(page)

    open_page(page, "Endpoints")
    assert_rendered_as_text(get_rows(page), topic, "onerror=alert(1)")
    assert_fits_mobile_viewport(page)
    page.get_by_role("link", name=endpoint_id).click()
    assert_rendered_as_text(get_region(page, "Details"), topic, header, "onerror=alert(1)")
    assert_rendered_as_text(get_rows(page), "X_WEBHOOK_DELIVERY_REJECTED", "<b/class=injected>", topic)
    assert_fits_mobile_viewport(page)
    mock.webhook_status = 200
    for expected_count, button_name in enumerate(["Replay missed", "Replay"], start=2):
        page.get_by_role("button", name=button_name, exact=True).first.click()
        click_button(page.get_by_role("dialog"), "Replay")
        expect(page.get_by_role("dialog")).to_have_count(0)
        wait_until(lambda expected_count=expected_count: count_attempts() == expected_count)
        click_button(page, "Refresh")
        expect(get_rows(page)).to_have_count(expected_count)
        expect(get_rows(page).first.locator(".badge")).to_have_text("200")


def test_disable_and_delete_endpoint(page, stack, mock):
    endpoint_id = create_endpoint(stack, stack.create_key("acme"), f"{mock.url}/hook?{build_xss_payload('url')}")

    def get_statuses():
        return [endpoint["status"] for endpoint in stack.call_admin("GET", "/tenants/acme/endpoints")["data"]]

    sign_in(page, stack)
    open_page(page, "Endpoints")
    page.get_by_role("link", name=endpoint_id).click()
    for action in ["Disable", "Delete"]:
        click_button(page, action)
        assert_rendered_as_text(page.get_by_role("dialog"), "acme", "onerror=alert(1)")
        click_button(page, "Cancel")
    assert get_statuses() == ["enabled"]

    click_button(page, "Disable")
    click_button(page, "Disable endpoint")
    expect(get_title(page)).to_contain_text("disabled")
    expect(page.get_by_role("button", name="Disable", exact=True)).to_have_count(0)
    assert get_statuses() == ["disabled"]
    click_button(page, "Delete")
    click_button(page, "Delete endpoint")
    expect(page.get_by_text("No endpoints")).to_be_visible()
    assert get_statuses() == []
