"""The job page."""

import json
import re

from conftest import wait_until
from helpers import (
    assert_fits_mobile_viewport,
    assert_rendered_as_text,
    build_xss_payload,
    click_button,
    get_region,
    get_rows,
    get_title,
    open_page,
    sign_in,
)
from playwright.sync_api import expect


def test_sign_in_inspect_failed_job_and_rerun(page, stack, mock):
    key, webhook_url = stack.create_key("acme"), f"{mock.url}/hook?{build_xss_payload('webhook_url')}"
    stack.run_job(key, ["fine"])
    mock.rejection_message = build_xss_payload("provider error")
    metadata = {build_xss_payload("name"): build_xss_payload("metadata"), "big": 12345678901234567891}
    failed_job_id = stack.run_job(
        key, [build_xss_payload("input"), "unmetered"], metadata=metadata, webhook_url=webhook_url
    )

    page.goto("/admin")
    expect(page.get_by_label("Admin key")).to_be_focused()
    page.keyboard.type(stack.admin_key)
    page.keyboard.press("Enter")
    # Two calls at $0.00015435 and one at $0.0025725: no digit may be rounded away.
    expect(get_region(page, "Spend by tenant")).to_contain_text("acme$0.0028812 + up to $")
    expect(get_region(page, "Spend by model")).to_contain_text("mock-large$0.0025725")
    expect(get_region(page, "Throughput").get_by_role("img", name="1 completed, 1 failed")).to_be_visible()
    assert_fits_mobile_viewport(page)
    get_region(page, "Failures by code").get_by_role("link", name="JOB_STEP_FAILED").click()
    expect(get_title(page)).to_have_text("Jobs")
    expect(get_rows(page)).to_have_count(1)
    assert_fits_mobile_viewport(page)
    get_rows(page).get_by_role("link").click()

    assert_rendered_as_text(
        get_region(page, "Cause"), "JOB_STEP_FAILED at step merge", build_xss_payload("provider error")
    )
    expect(page.locator(".attempt[open]")).to_contain_text("Merge these:")
    page.locator("summary", has_text="parts[0]").press("Enter")
    assert_rendered_as_text(
        page.locator(".attempt[open]", has_text="parts[0]"), f"The model read: Summarise: {build_xss_payload('input')}"
    )
    documents = get_region(page, "Documents")
    assert_rendered_as_text(
        documents,
        build_xss_payload("input"),
        build_xss_payload("name"),
        build_xss_payload("metadata"),
        "12345678901234567891",
    )
    assert_rendered_as_text(get_region(page, "Details"), "injected")
    expect(get_rows(get_region(page, "Cost rows")).filter(has_text="unknown")).to_contain_text("up to $")
    expect(page.locator(".stat", has_text="Ledger chain")).to_contain_text("Intact")
    expect(get_region(page, "Deliveries")).to_contain_text("delivered")
    assert_fits_mobile_viewport(page)

    mock.rejection_message = None
    click_button(page, "Rerun")
    click_button(page, "Rerun job")
    expect(get_title(page)).to_contain_text("completed")
    assert failed_job_id not in page.url
    expect(get_region(page, "Details").get_by_role("link", name=failed_job_id[:14])).to_be_visible()
    expect(get_region(page, "Timeline")).to_contain_text("reused")
    expect(page.locator(".stat", has_text="Signature")).to_contain_text("Valid")
    assert_rendered_as_text(get_region(page, "Result"), build_xss_payload("input"))


def test_long_timeline_and_an_outage(page, stack):
    key = stack.create_key("acme")
    job_id = stack.run_job(key, ["x" * 10_000] + ["short"] * 44)
    sign_in(page, stack)
    page.goto(f"/admin#/jobs/{job_id}")
    click_button(page, "Show 6 more")
    expect(page.locator(".attempt")).to_have_count(46)
    page.locator("summary", has_text="parts[0]").click()
    assert_fits_mobile_viewport(page)
    page.locator(".attempt[open]").get_by_role("link", name="Show more of this step").click()
    expect(page.locator(".attempt")).to_have_count(1)
    expect(page.locator(".attempt[open]")).to_contain_text("x" * 10_000)

    stack.submit(key, "summary", ["outage"] * 20)
    wait_until(lambda: stack.call_admin("GET", "/overview")["outages"])
    open_page(page, "Overview")
    expect(page.locator(".notice")).to_contain_text(re.compile("is down.*down for repairs"))


def test_rerun_shows_units_superseded_by_and_reused_http_response(page, stack, mock):
    first_job_id = stack.run_job(stack.create_key("acme"), ["order"], job_type="refund")
    sign_in(page, stack)
    page.goto(f"/admin#/jobs/{first_job_id}")
    details = get_region(page, "Details")
    expect(details).to_contain_text("Units1,234.5")
    expect(details).not_to_contain_text("Superseded by")
    click_button(page, "Rerun")
    click_button(page, "Rerun job")
    expect(details).to_contain_text("Units0Only a submission's first completed run has units")
    rerun_job_id = page.url.rpartition("/")[2]
    attempt = page.locator(".attempt")
    expect(attempt.locator(".badge")).to_have_text("reused")
    attempt.locator("summary").click()
    expect(attempt).to_contain_text("No request was sent")
    expect(attempt.locator("figure", has_text="Response")).to_contain_text("refund-1")
    assert mock.refund_count == 1

    attempt.get_by_role("link", name=first_job_id[:14]).click()
    expect(details).to_contain_text(f"Superseded by{rerun_job_id[:14]}")
    click_button(page, "Rerun")
    expect(page.get_by_role("dialog")).to_contain_text("This job was already rerun")
    click_button(page, "Cancel")
    details.get_by_role("link", name=rerun_job_id[:14]).click()
    expect(details).to_contain_text(f"Rerun of{first_job_id[:14]}")
    open_page(page, "Jobs")
    expect(get_rows(page).filter(has_text="superseded")).to_contain_text(first_job_id[:14])


def test_schema_violation_is_shown_as_rejected(page, stack):
    job_id = stack.run_job(stack.create_key("acme"), ["post"], job_type="classify")
    violation = stack.call_admin("GET", f"/jobs/{job_id}")["attempts"][-1]["error"]
    sign_in(page, stack)
    page.goto(f"/admin#/jobs/{job_id}")
    expect(page.locator(".attempt summary .badge.error")).to_have_text(["rejected", "rejected"])
    attempt = page.locator(".attempt[open]")
    expect(attempt.locator("figure", has_text="Schema violation")).to_contain_text(violation)
    expect(attempt.locator("figure").last).to_have_text('Response{"spam": "maybe"}')
    expect(get_region(page, "Details")).not_to_contain_text("Units")


def build_choices(content):
    return [{"message": {"content": content}, "finish_reason": "stop"}]


def test_fallback_repair_and_verbatim_response(page, stack, mock):
    response_model, invalid_field = build_xss_payload("response_model"), "<img class=injected>"
    raw_output = f'<think>{build_xss_payload("reasoning")}</think>\n{{"spam": true}}'
    mock.response_overrides = [
        {"choices": build_choices(json.dumps({invalid_field: "maybe"})), "model": "mock-large"},
        {"choices": build_choices(raw_output), "model": response_model, "service_tier": "flex"},
    ]
    job_id = stack.run_job(stack.create_key("acme"), ["post"], job_type="triage")
    repair_prompt = stack.call_admin("GET", f"/jobs/{job_id}")["attempts"][-1]["repair_prompt"]
    sign_in(page, stack)
    page.goto(f"/admin#/jobs/{job_id}")
    expect(page.locator(".attempt > summary > .badge")).to_have_text(["failed", "rejected", "done"])
    failed, rejected, repaired = page.locator(".attempt").all()
    for attempt in (failed, rejected, repaired):
        attempt.locator("summary").first.click()

    expect(failed).to_contain_text("Modelmock-retired")
    expect(failed.locator(".fallback")).to_have_count(0)
    expect(page.locator(".fallback")).to_have_text(["fallback: deep"] * 2)
    expect(rejected).to_contain_text("Modelmock-large")
    for absent_label in ["Response model", "Repair prompt", "Verbatim response"]:
        expect(rejected).not_to_contain_text(absent_label)

    assert_rendered_as_text(repaired, f"Response model{response_model}")
    repair_figure = repaired.locator("figure", has_text="Repair prompt, sent after the response of attempt 2")
    assert_rendered_as_text(repair_figure, repair_prompt, invalid_field)
    expect(repaired.locator(".texts")).not_to_contain_text("<think>")
    verbatim_text = repaired.locator(".raw-output pre")
    expect(verbatim_text).to_be_hidden()
    repaired.get_by_text("Verbatim response").press("Enter")
    expect(verbatim_text).to_be_visible()
    assert_rendered_as_text(verbatim_text, raw_output)

    cells = get_region(page, "Cost rows").locator("td[data-label='Response model']")
    expect(cells).to_have_text(["standard tier", "mock-largestandard tier", f"{response_model}flex tier"])
    assert_fits_mobile_viewport(page)
