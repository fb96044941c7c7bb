"""The Tenants and Keys pages."""

import re

from helpers import (
    assert_fits_mobile_viewport,
    assert_rendered_as_text,
    build_xss_payload,
    click_button,
    create_endpoint,
    get_rows,
    get_title,
    open_page,
    sign_in,
)
from playwright.sync_api import expect


def test_tenants_and_keys(page, stack):
    sign_in(page, stack)
    open_page(page, "Tenants")
    click_button(page, "New tenant")
    page.get_by_label("Tenant id").fill("globex")
    page.get_by_label("Monthly budget").fill("1234567.000000001")
    page.keyboard.press("Enter")
    expect(get_rows(page).filter(has_text="globex")).to_contain_text("$1,234,567.000000001")
    click_button(get_rows(page).filter(has_text="globex"), "Edit limits")
    page.get_by_label("Monthly budget").fill("")
    page.get_by_label("Requests a second").fill("7")
    click_button(page, "Save")
    expect(get_rows(page).filter(has_text="globex")).to_contain_text("7/s")
    assert stack.call_admin("GET", "/tenants/globex")["monthly_budget_usd"] is None

    open_page(page, "Keys")
    click_button(page, "New key")
    page.get_by_label("Tenant").select_option("globex")
    click_button(page, "Make key")
    key = page.get_by_role("dialog", name="A key for globex").locator("pre").inner_text()
    assert stack.call(key, "GET", "/v1/jobs")[0] == 200
    click_button(page, "Done")
    expect(page.locator("body")).not_to_contain_text(key)
    click_button(get_rows(page).filter(has_text="globex"), "Revoke")
    click_button(page, "Revoke key")
    expect(get_rows(page).filter(has_text="globex")).to_contain_text("revoked")
    expect(page.get_by_role("status")).to_contain_text("No endpoint was disabled")


def test_revoking_key_lists_disabled_endpoints(page, stack, mock):
    leaked_key = stack.call_admin("POST", "/keys", {"tenant": "acme"})
    disabled_id = create_endpoint(stack, leaked_key["key"], f"{mock.url}/hook?{build_xss_payload('url')}")
    unaffected_id = create_endpoint(stack, stack.create_key("acme"), f"{mock.url}/hook")
    sign_in(page, stack)
    open_page(page, "Keys")
    click_button(get_rows(page).filter(has_text=leaked_key["key_id"]), "Revoke")
    expect(page.get_by_role("dialog")).to_contain_text("Every endpoint that this key created or changed is disabled")
    click_button(page, "Revoke key")
    dialog = page.get_by_role("dialog", name="Key revoked")
    assert_rendered_as_text(dialog, "Disabled 1 endpoint", "onerror=alert(1)")
    expect(dialog).not_to_contain_text(unaffected_id)
    expect(dialog).not_to_contain_text("This list has")
    assert_fits_mobile_viewport(page)
    dialog.get_by_role("link", name=disabled_id).click()
    expect(get_title(page)).to_contain_text("disabled")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_partial_list_of_disabled_endpoints_shows_total_and_links_to_all(page, stack, mock):
    """Reaching 2 MiB takes hundreds of endpoints, so this shortens the server's responses."""

    def truncate_disabled_endpoints(route):
        revoked = route.fetch().json()
        route.fulfill(json=revoked | {"disabled_endpoints": revoked["disabled_endpoints"][:2]})

    def request_one_item(route):
        route.continue_(url=route.request.url + ("&" if "?" in route.request.url else "?") + "limit=1")

    leaked_key = stack.call_admin("POST", "/keys", {"tenant": "acme"})
    endpoint_ids = [create_endpoint(stack, leaked_key["key"], f"{mock.url}/hook") for _ in range(3)]
    page.route(f"**/admin/v1/keys/{leaked_key['key_id']}", truncate_disabled_endpoints)
    page.route(re.compile(r"/admin/v1/(keys|tenants|tenants/acme/endpoints)(\?|$)"), request_one_item)
    sign_in(page, stack)
    open_page(page, "Keys")
    expect(get_rows(page)).to_have_count(2)
    click_button(get_rows(page).filter(has_text=leaked_key["key_id"]), "Revoke")
    click_button(page, "Revoke key")
    dialog = page.get_by_role("dialog", name="Key revoked")
    assert_rendered_as_text(dialog, "Disabled 3 endpoints", "This list has 2 of them")
    dialog.get_by_role("link", name="The tenant's endpoints").click()
    expect(get_title(page)).to_have_text("Endpoints")
    expect(get_rows(page)).to_have_count(len(endpoint_ids))
    assert set(get_rows(page).get_by_role("link").all_inner_texts()) == set(endpoint_ids)
    get_rows(page).last.get_by_role("link").click()
    expect(get_title(page)).to_contain_text("disabled")


def test_new_key_sends_signed_only_if_selected(page, stack):
    stack.call_admin("PUT", "/tenants/acme", {})
    sign_in(page, stack)
    open_page(page, "Keys")
    for choice, expected_fields, expected_kind in [
        ("Signed", {"signed": True}, "signed"),
        (None, {}, "signed"),
        ("Unsigned", {"signed": False}, "unsigned"),
        (None, {}, "unsigned"),
    ]:
        click_button(page, "New key")
        page.get_by_label("Tenant", exact=True).select_option("acme")
        if choice:
            page.get_by_label("Signing").select_option(label=choice)
        with page.expect_request(lambda request: request.method == "POST") as request:
            click_button(page, "Make key")
        assert request.value.post_data_json == {"tenant": "acme", **expected_fields}
        dialog = page.get_by_role("dialog", name="A key for acme")
        expect(dialog).to_contain_text(f"This key is {expected_kind}")
        expect(dialog.locator("pre")).to_have_count(2 if expected_kind == "signed" else 1)
        click_button(dialog, "Done")
