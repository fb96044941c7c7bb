"""The Submit page, and stopping and exporting the submitted job."""

from conftest import wait_until
from helpers import (
    assert_fits_mobile_viewport,
    click_button,
    format_time_input,
    get_region,
    get_rows,
    get_title,
    open_page,
    sign_in,
)
from playwright.sync_api import expect


def test_submit_follow_stop_and_export(page, stack):
    sign_in(page, stack)
    open_page(page, "Submit a job")
    page.get_by_label("Job type").select_option("nap")
    editor = page.get_by_label("Input", exact=True)
    for text, expected_error in [("{", "Input is not JSON"), ('{"sections": 1}', "/input/sections")]:
        editor.fill(text)
        click_button(page, "Submit and follow")
        expect(page.get_by_role("alert")).to_contain_text(expected_error)
    editor.fill('{"sections": ["zzz"]}')
    click_button(page, "Submit and follow")
    expect(get_title(page)).to_contain_text("running")
    job_id = page.url.rpartition("/")[2]
    click_button(page, "Stop")
    click_button(page, "Stop job")
    expect(get_region(page, "Cause")).to_contain_text("JOB_STOPPED")

    open_page(page, "Jobs")
    page.get_by_label("Type", exact=True).select_option("nap")
    page.get_by_label("Until (UTC)").fill(format_time_input(hours=1))
    click_button(page, "Search")
    click_button(page, "Rerun matching")
    click_button(page, "Rerun 1 job")
    expect(get_rows(page)).to_have_count(2)
    click_button(page, "Stop matching")
    click_button(page, "Stop 1 job")
    wait_until(lambda: len(stack.call_admin("GET", "/jobs?failure_code=JOB_STOPPED")["data"]) == 2)
    open_page(page, "Exports")
    click_button(page, "New export")
    page.get_by_label("Source").select_option("jobs")
    click_button(page, "Start export")
    with page.expect_download() as download:
        page.get_by_role("link", name="part-0.csv").click()
    assert job_id in download.value.path().read_text()
    open_page(page, "Exports")
    expect(get_rows(page)).to_contain_text("completed")
    assert_fits_mobile_viewport(page)

    open_page(page, "Jobs")
    page.get_by_label("Job or key id").fill(job_id)
    page.keyboard.press("Enter")
    expect(get_region(page, "Cause")).to_be_visible()
