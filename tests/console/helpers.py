"""Page actions and assertions that the test modules share."""

from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect


def build_xss_payload(field):
    """Returns text that creates an `.injected` element if it is parsed as HTML."""
    return f"<img class=injected src=x onerror=alert(1)><b class=injected>{field}</b>"


def sign_in(page, stack):
    page.goto(f"/admin#key={stack.admin_key}")
    expect(get_title(page)).to_contain_text("Overview")


def get_title(page):
    return page.get_by_role("heading", level=1)


def open_page(page, name):
    page.get_by_role("navigation", name="Pages").get_by_role("link", name=name, exact=True).click()
    expect(get_title(page)).to_contain_text(name)


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def get_region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def get_rows(scope):
    return scope.locator("tbody tr")


def format_time_input(**offset):
    return f"{datetime.now(UTC) + timedelta(**offset):%Y-%m-%dT%H:%M}"


def create_endpoint(stack, key, url):
    status, endpoint = stack.call(key, "POST", "/v1/endpoints", {"url": url, "topics": ["invoice.paid"]})
    assert status == 201, endpoint
    return endpoint["endpoint_id"]


def assert_rendered_as_text(scope, *texts):
    for text in texts:
        expect(scope).to_contain_text(text)
    assert scope.page.locator(".injected").count() == 0


def assert_fits_mobile_viewport(page):
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390, page.url
    page.set_viewport_size({"width": 1440, "height": 900})
