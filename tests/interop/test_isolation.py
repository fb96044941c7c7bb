"""Tenant isolation in `jobspine dev`: reported waits, and restarts during model calls."""

import json
import re
import signal
import threading

import pytest
from harness import CONFIG, MockServer, Stack, Tenant, handle_chat_completion, replace_required, wait_until

HELD_JOB_COUNT = 20


class HeldCalls:
    """A model that does not respond to a prompt that starts with "held" until `released` is set."""

    def __init__(self):
        self.url, self.prompts, self.released = "", [], threading.Event()

    def write_config(self, directory, max_concurrency: int) -> None:
        config = replace_required(CONFIG, "[models.mock]", f"[models.mock]\nmax_concurrency = {max_concurrency}")
        (directory / "jobspine.toml").write_text(config.replace("PROVIDER", self.url))

    def handle_request(self, request):
        prompt = json.loads(request.body)["messages"][-1]["content"]
        if prompt.startswith("held"):
            self.prompts.append(prompt)
            self.released.wait()
        return handle_chat_completion(request)


@pytest.fixture
def held_calls():
    calls = HeldCalls()
    with MockServer(calls.handle_request) as provider:
        calls.url = provider.url
        yield calls
        calls.released.set()


def get_waits_detail(tenant) -> str:
    rows = tenant.operator.run_json("doctor")["data"]
    expected_checks = ["admin", "config", "gate", "worker", "export", "scheduler", "queues", "waits"]
    assert [(row["check"], row["ok"]) for row in rows] == [(check, True) for check in expected_checks]
    return rows[-1]["detail"]


def test_doctor_reports_waits_without_failing(held_calls, tmp_path):
    held_calls.write_config(tmp_path, max_concurrency=1)
    with Stack(tmp_path) as stack:

        def list_waiting_tenants():
            return {wait["tenant"] for wait in stack.admin.get("/overview").json()["waits"]}

        tenants = [Tenant(stack, f"tenant-{index}", tmp_path) for index in range(5)]
        first = tenants[0]
        assert get_waits_detail(first) == "nothing is waiting"

        # Each of the two containers has one call slot, so every tenant has a job that waits.
        for tenant_count, other_tenants, suffix in [(1, [first], ""), (3, tenants[1:], "; and 2 more in the console")]:
            for tenant in other_tenants * 3:
                tenant.submit("generation", {"prompt": "held"})
            names = {tenant.name for tenant in other_tenants}
            wait_until(lambda names=names: names <= list_waiting_tenants(), f"waits of {names}")
            wait_pattern = r"tenant-\d: [1-3] for call_slot \(mock-1\) since [^;]+"
            detail = get_waits_detail(first)
            assert re.fullmatch("; ".join([wait_pattern] * tenant_count) + suffix, detail), detail

        held_calls.released.set()
        wait_until(lambda: not list_waiting_tenants(), "the waits to end")
        assert get_waits_detail(first) == "nothing is waiting"


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM], ids=lambda value: value.name)
def test_jobs_run_concurrently_after_three_clean_stops(held_calls, tmp_path, stop_signal):
    """Three lost leases would make each job run alone."""
    held_calls.write_config(tmp_path, max_concurrency=64)
    prompts = [f"held {index}" for index in range(HELD_JOB_COUNT)]

    def wait_for_all_calls():
        wait_until(lambda: set(held_calls.prompts) == set(prompts), f"{HELD_JOB_COUNT} concurrent calls")
        assert len(held_calls.prompts) == HELD_JOB_COUNT

    job_ids = []
    for _ in range(3):
        with Stack(tmp_path) as stack:
            busy = Tenant(stack, "busy", tmp_path)
            job_ids = job_ids or [busy.submit("generation", {"prompt": prompt}) for prompt in prompts]
            wait_for_all_calls()
            stack.dev.stop(stop_signal)
            assert stack.dev.process.returncode == 0, stack.dev.log.read_text()
        held_calls.prompts.clear()

    with Stack(tmp_path) as stack:
        busy, quiet = Tenant(stack, "busy", tmp_path), Tenant(stack, "quiet", tmp_path)
        wait_for_all_calls()
        assert quiet.wait_for_job(quiet.submit("generation", {"prompt": "Hello"})).get("result") == "<Hello>"
        assert {busy.api.get(f"/jobs/{job_id}").json()["status"] for job_id in job_ids} == {"running"}
        held_calls.released.set()
        assert [busy.wait_for_job(job_id).get("result") for job_id in job_ids] == [f"<{text}>" for text in prompts]
