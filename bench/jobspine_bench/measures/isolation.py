"""A quiet tenant's start latency beside each load of another tenant, and beside all job loads at once."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial

from .. import aws, loads
from ..api import Api, build_submission
from ..mocks import echo_request
from ..probes import START_TARGET_S, THROTTLED_START_TARGET_S, check_latencies, sample_latencies
from ..report import check_at_least, check_at_most
from ..run import BenchmarkRun, Measure
from ..scope import wait_until
from ..testbed import Testbed, count_failures, format_counts, open_testbed, wait_until_stable

WEBHOOK_TARGET_S = 10


async def _probe_slow_calls(testbed: Testbed, label: str) -> None:
    """Starts the workers, and probes the load's own model while the load ramps up and once it is stable."""
    run, model = testbed.run, testbed.slow_model
    probe = testbed.create_job_probe(await testbed.add_quiet_tenant(), "slow")
    await testbed.start_workers()
    ramp = testbed.scope.start_task(wait_until_stable(lambda: model.request_count))
    latencies_s = await sample_latencies(run, probe, lambda: not ramp.done(), min_count=1)
    latencies_s += await sample_latencies(run, probe)
    note = f"{model.in_flight_count:,} calls in flight; {await testbed.describe_waits()}"
    run.report(check_latencies(run, f"Quiet job beside {label}", latencies_s, START_TARGET_S, note))


async def _measure_slow_calls(label: str, queue_load: Callable[[Testbed], Awaitable[None]], run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        await queue_load(testbed)
        await _probe_slow_calls(testbed, label)


async def _queue_slow_tenants(testbed: Testbed) -> None:
    tenant_count = testbed.run.select_size(500, 10)
    await loads.queue_tenant_backlogs(testbed, tenant_count, tenant_count * 6, "slow")


async def _measure_sockets(run: BenchmarkRun) -> None:
    open_file_counts: list[int] = []

    async def sample_open_files(testbed: Testbed) -> None:
        while True:
            open_file_counts.extend(worker.count_open_files() for worker in testbed.containers["worker"])
            await asyncio.sleep(0.2)

    async with open_testbed(run) as testbed:
        await loads.queue_concurrent_calls(testbed)
        testbed.scope.start_task(sample_open_files(testbed))
        await _probe_slow_calls(testbed, "800 calls per worker on four models")
        testbed.slow_model.released.set()
        await testbed.wait_until_drained(20)
        error_count = testbed.count_log_lines("worker", "Too many open files") + await testbed.count_outages()
        outcomes = await testbed.count_outcomes()
        note = f"at most {max(open_file_counts):,} open files, of 1,024; {format_counts(outcomes)}"
        problem_count = error_count + outcomes.total() - outcomes["completed"]
        run.report(
            check_at_most("800 calls per worker: EMFILE errors, outages, incomplete jobs", problem_count, "", 0, note)
        )


async def _report_spend(testbed: Testbed, label: str) -> None:
    rows = await aws.scan_table(testbed.stack.dynamodb, "cognitive_cost", "tenant", "cost_usd", "max_cost_usd")
    costs = [Decimal(row.get("cost_usd", row.get("max_cost_usd", 0))) for row in rows if row["tenant"] == "budget"]
    outcomes = await testbed.count_outcomes("budget")
    note = f"{testbed.medium_model.request_count} calls, {len(costs)} cost rows; {format_counts(outcomes)}"
    testbed.run.report(check_at_most(label, float(sum(costs)), "USD", float(loads.MONTHLY_BUDGET_USD), note))


async def _measure_budget(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        await loads.queue_budget_jobs(testbed)
        probe = testbed.create_job_probe(await testbed.add_quiet_tenant(), "medium")
        await testbed.start_workers()
        latencies_s = await sample_latencies(run, probe)
        run.report(check_latencies(run, "Quiet job beside 40 jobs on a monthly budget", latencies_s, START_TARGET_S))
        await testbed.wait_until_drained(45)
        await _report_spend(testbed, "Spend of 40 concurrent jobs on a monthly budget")


async def _measure_exports(run: BenchmarkRun) -> None:
    async def export_nothing(api: Api) -> None:
        accepted = await api.call("POST", "/v1/exports", {"source": "webhook_attempts", "format": "csv"})
        # A long poll backs off, which would add to the measured latency.
        while (job := await api.call("GET", f"/v1/jobs/{accepted['job_id']}"))["status"] != "completed":
            if job["status"] == "failed":
                raise RuntimeError(f"the quiet tenant's export failed: {job['failure']}")
            await asyncio.sleep(0.05)

    async with open_testbed(run) as testbed:
        await loads.start_paced_exports(testbed)
        quiet = await testbed.add_quiet_tenant()
        latencies_s = await sample_latencies(run, partial(export_nothing, quiet))
        note = f"to its result; {(await testbed.count_outcomes('exports'))['running']} paced exports started"
        run.report(check_latencies(run, "Quiet export beside 10 paced exports", latencies_s, START_TARGET_S, note))


async def _measure_webhooks(run: BenchmarkRun, *, in_dev: bool) -> None:
    async with open_testbed(run, services_only=not in_dev) as testbed:
        admin = testbed.stack.admin
        if not in_dev:
            admin = Api((await testbed.start_container("admin")).send, admin.key)
        url = await testbed.scope.serve(testbed.probes.intercept_probes(echo_request, echo_request))
        await (await testbed.stack.add_tenant("quiet")).call("POST", "/v1/endpoints", {"url": url, "topics": ["*"]})
        await loads.queue_hanging_deliveries(testbed, admin)
        if not in_dev:
            await testbed.start_consumers("webhook")
        event = {"tenant": "quiet", "topic": "order.paid"}
        probe = testbed.probes.create_probe(
            lambda marker: admin.call("POST", "/admin/v1/events", event | {"payload": {"text": marker}})
        )
        latencies_s = await sample_latencies(run, probe, min_count=8)
        label = f"Quiet webhook beside 40 events for 100 hanging endpoints{', in dev' * in_dev}"
        run.report(check_latencies(run, label, latencies_s, WEBHOOK_TARGET_S))


async def _measure_service(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        await loads.queue_service_jobs(testbed)
        model_probe = testbed.create_job_probe(await testbed.add_quiet_tenant(), "fast")
        service_probe = testbed.create_job_probe(await testbed.add_quiet_tenant("quiet2"), "service")
        await testbed.start_workers()
        model_latencies_s, service_latencies_s = await asyncio.gather(
            sample_latencies(run, model_probe, min_count=8), sample_latencies(run, service_probe, min_count=8)
        )
        label = "300 jobs on a service that accepts 10 a second"
        run.report(check_latencies(run, f"Quiet job beside {label}", model_latencies_s, START_TARGET_S))
        run.report(check_latencies(run, "Quiet request to that service", service_latencies_s, THROTTLED_START_TARGET_S))
        await testbed.wait_until_drained(run.select_size(75, 10))
        outcomes, service = await testbed.count_outcomes(), testbed.limited_service
        duration_s = service.accepted_times[-1] - service.accepted_times[0]
        note = f"{format_counts(outcomes)} in {duration_s:.0f} s; {len(service.rejected_times):,} rejections"
        run.report(
            check_at_most(f"{label}: failed or unfinished", outcomes.total() - outcomes["completed"], "", 0, note)
        )


async def _measure_sleeps(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        sleep_count = await loads.queue_sleeps(testbed)
        probe = testbed.create_job_probe(await testbed.add_quiet_tenant(), "fast")
        await testbed.start_workers()
        latencies_s = await sample_latencies(run, probe)
        run.report(check_latencies(run, "Quiet job beside 1,000 sleeps of 2 h", latencies_s, START_TARGET_S))
        entries = await aws.scan_table(testbed.stack.dynamodb, "steps", "sk")
        started_count = sum(entry["sk"].startswith("a#s0[") for entry in entries)
        run.report(check_at_least("1,000 sleeps of 2 h: in progress at once", started_count, "", sleep_count))


async def _measure_restarts(run: BenchmarkRun) -> None:
    job_count, stop_times_s = 20, []

    async def wait_for_calls(testbed: Testbed, previous_count: int) -> int:
        """Returns the number of calls since `previous_count`, once each job has made one or after 10 s."""
        with contextlib.suppress(TimeoutError):
            await wait_until(lambda: testbed.slow_model.request_count >= previous_count + job_count, "the calls", 10)
        return testbed.slow_model.request_count - previous_count

    async with open_testbed(run, services_only=False) as testbed:
        stack = testbed.stack
        probe = testbed.create_job_probe(await stack.add_tenant("quiet"), "slow")
        for index in range(job_count):
            await stack.tenant.submit(build_submission("slow", {"text": str(index)}))
        call_counts = [await wait_for_calls(testbed, 0)]
        for _ in range(3):
            start_time = time.perf_counter()
            stack.process.child.send_signal(signal.SIGINT)
            await asyncio.wait_for(stack.process.child.wait(), 40)
            stop_times_s.append(time.perf_counter() - start_time)
            previous_count = testbed.slow_model.request_count
            await stack.start()
            call_counts.append(await wait_for_calls(testbed, previous_count))
        note = f"the slowest stop took {max(stop_times_s):.1f} s"
        latencies_s = await sample_latencies(run, probe)
        run.report(
            check_latencies(run, "Quiet job after three Ctrl-C restarts of dev", latencies_s, START_TARGET_S, note)
        )
        note = f"calls within 10 s of each start: {call_counts}"
        run.report(check_at_least("Jobs resumed after the third restart", call_counts[-1], "", job_count, note))


async def _measure_all_loads(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        # The loads that hold resources longest are queued first, so that they start before the backlogs compete.
        for queue_load in (
            *(loads.queue_large_jobs, loads.queue_json_items, loads.queue_small_maps, loads.queue_large_steps),
            *(loads.queue_sleeps, loads.queue_concurrent_calls, loads.queue_budget_jobs, loads.queue_service_jobs),
            *(loads.queue_slow_jobs, loads.queue_quota_backlog),
        ):
            await queue_load(testbed)
        await loads.queue_tenant_backlogs(testbed, run.select_size(500, 10), run.select_size(5000, 60))
        probe = testbed.create_job_probe(await testbed.add_quiet_tenant(), "slow")
        limited_probe = testbed.create_job_probe(await testbed.add_quiet_tenant("quiet2"), "limited")
        await testbed.start_workers()
        # Long enough for the first 30 s calls to end.
        timer = testbed.scope.start_task(asyncio.sleep(run.select_size(40, 3)))
        latencies_s, limited_latencies_s = await asyncio.gather(
            *(sample_latencies(run, each, lambda: not timer.done()) for each in (probe, limited_probe))
        )
        note = f"{testbed.slow_model.in_flight_count:,} calls of 30 s in flight; {await testbed.describe_waits()}"
        run.report(check_latencies(run, "Quiet job beside all loads", latencies_s, START_TARGET_S, note))
        label = "Quiet call to the throttled model beside all loads"
        run.report(check_latencies(run, label, limited_latencies_s, THROTTLED_START_TARGET_S))
        outcomes = await testbed.count_outcomes()
        run.report(testbed.check_peak_memory("All loads: the worker's peak memory", "worker"))
        await _report_spend(testbed, "All loads: spend on the monthly budget")
        problem_count = count_failures(outcomes) - outcomes["JOB_BUDGET_EXHAUSTED"] + await testbed.count_outages()
        label = "All loads: outages, and failures other than the budget's"
        run.report(check_at_most(label, problem_count, "", 0, format_counts(outcomes)))


CASES: dict[str, Measure] = {
    "large-jobs": partial(_measure_slow_calls, "20 jobs of 4 MB with 30 s calls", loads.queue_large_jobs),
    "full": partial(_measure_slow_calls, "full containers of 30 s calls", loads.queue_slow_jobs),
    "full-tenants": partial(_measure_slow_calls, "500 tenants' backlogs of 30 s calls", _queue_slow_tenants),
    "sockets": _measure_sockets,
    "budget": _measure_budget,
    "exports": _measure_exports,
    "webhooks": partial(_measure_webhooks, in_dev=False),
    "webhooks-dev": partial(_measure_webhooks, in_dev=True),
    "service": _measure_service,
    "sleeps": _measure_sleeps,
    "restarts": _measure_restarts,
    "all": _measure_all_loads,
}
