"""The cost of fair scheduling: the same backlog, owned by one tenant or by 500."""

import time
from dataclasses import dataclass, replace
from statistics import median

from .. import loads
from ..probes import START_TARGET_S, check_latencies, sample_latencies
from ..proxy import Call, Proxy, summarize_calls
from ..report import Result, check_at_most, compare_to_baseline
from ..run import BenchmarkRun
from ..scope import wait_until
from ..testbed import open_testbed
from ..web import Client, Message


@dataclass
class Round:
    job_count: int
    jobs_per_s: float
    latencies_s: list[float]
    calls: list[Call]


async def _record_table(call: Call, store: Client, request: Message) -> Message:
    if call.operation == "Query":
        query = request.json()
        call.subject = ".".join(query[key] for key in ("TableName", "IndexName") if key in query)
    return await store.send(request)


async def _run_round(run: BenchmarkRun, tenant_count: int, proxy: Proxy | None = None) -> Round:
    """Measures from 10% to 60% of the backlog, so that the workers are warm and every tenant still has a backlog."""
    backlog_size = run.select_size(5000, 200)
    async with open_testbed(run) as testbed:
        await loads.queue_tenant_backlogs(testbed, tenant_count, backlog_size)
        probe, model = testbed.create_job_probe(await testbed.add_quiet_tenant(), "fast"), testbed.fast_model
        await testbed.start_workers(await proxy.start_listeners(testbed.stack, services=["DYNAMODB"]) if proxy else {})
        await wait_until(lambda: model.request_count >= backlog_size * 0.1, "10% of the jobs")
        start_time, start_count, end_count = time.perf_counter(), model.request_count, backlog_size * 0.6
        sampler = testbed.scope.start_task(
            sample_latencies(run, probe, lambda: model.request_count < end_count, min_count=1)
        )
        await wait_until(lambda: model.request_count >= end_count, "60% of the jobs")
        job_count, duration_s = model.request_count - start_count, time.perf_counter() - start_time
        calls = [call for call in proxy.calls if call.start_time >= start_time] if proxy else []
        return Round(job_count, job_count / duration_s, await sampler, calls)


async def measure_fair_scheduling(run: BenchmarkRun) -> None:
    """Throughput, queries per job and a quiet tenant's wait with 500 backlogged tenants, against one"""
    tenant_count = run.select_size(500, 20)
    rounds: dict[int, list[Round]] = {1: [], tenant_count: []}
    for index in range(run.select_size(3, 1)):
        # The order alternates, so that a drift in the machine's speed affects both sides.
        for count in sorted(rounds, reverse=index % 2 == 1):
            rounds[count].append(await _run_round(run, count))
    baseline_rates, rates = ([each.jobs_per_s for each in rounds[count]] for count in rounds)
    note = f"against one tenant; rounds: {[round(rate) for rate in rates]} and {[round(r) for r in baseline_rates]}"
    label = f"{tenant_count} backlogged tenants"
    run.report(compare_to_baseline(f"{label}: throughput", median(rates), "jobs/s", median(baseline_rates), 0.9, note))
    for count, name in ((tenant_count, label), (1, "one backlogged tenant")):
        latencies_s = [latency_s for each in rounds[count] for latency_s in each.latencies_s]
        run.report(check_latencies(run, f"Quiet job beside {name}", latencies_s, START_TARGET_S))

    # Count requests in separate rounds, because the proxy would slow the timed ones.
    for count, name in ((tenant_count, label), (1, "One backlogged tenant")):
        counted = await _run_round(run, count, Proxy(relay=_record_table))
        queries = [replace(call, operation=call.subject) for call in counted.calls if call.operation == "Query"]
        name, queries_per_job = f"{name}: DynamoDB queries per job", len(queries) / counted.job_count
        note = f"by the workers, at {counted.jobs_per_s:.0f} jobs/s: {summarize_calls(queries, counted.job_count)}"
        if count == 1:
            run.report(Result(name, queries_per_job, note=note))
        else:
            run.report(check_at_most(name, queries_per_job, "", 0.5, note))
