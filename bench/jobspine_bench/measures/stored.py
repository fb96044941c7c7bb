"""Latency of every list and console route with a large job history."""

import hashlib
import time
from datetime import UTC, datetime, timedelta
from functools import partial

from .. import aws, config, routes
from ..api import Api, build_submission
from ..container import start_function
from ..mocks import MockModel, MockReceiver
from ..proxy import Proxy, summarize_calls
from ..report import check_at_most
from ..run import BenchmarkRun
from ..scope import open_scope
from ..stack import Stack, start_stack

TENANTS = ["demo", *(f"tenant{index}" for index in range(9))]
SHARD_COUNT = 8
HISTORY_DAYS = 30


def _copy_job_row(source_row: aws.Item, index: int, created: datetime) -> aws.Item:
    """Copies `source_row` with a new job id, tenant and timestamp, and recomputes the index keys as the store does."""
    job_id = f"job_{hashlib.sha256(str(index).encode()).hexdigest()[:32]}"
    shard, tenant = hashlib.sha256(job_id.encode()).digest()[0] % SHARD_COUNT, TENANTS[index % len(TENANTS)]
    timestamp = created.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    overrides = dict.fromkeys(("created_at", "updated_at", "started_at", "completed_at"), timestamp) | {
        "job_id": job_id,
        "tenant": tenant,
        "sort_key": f"{timestamp}#{job_id[4:12]}",
        "tenant_shard": f"{tenant}#{shard}",
        "time_shard": f"#{shard}",
        "failed_shard": f"#{shard}",
    }
    attributes = {name: value for name, value in source_row.items() if not name.startswith("due_")}
    return attributes | {name: {"S": text} for name, text in overrides.items() if name in source_row}


async def _seed_jobs(stack: Stack, job_count: int, completed_id: str, failed_id: str) -> None:
    completed, failed = [
        (await aws.call_dynamodb(stack.dynamodb, "GetItem", TableName="jobs", Key={"job_id": {"S": job_id}}))["Item"]
        for job_id in (completed_id, failed_id)
    ]
    now, interval = datetime.now(UTC), timedelta(days=HISTORY_DAYS) / job_count
    await aws.fill_table(
        stack.dynamodb,
        "jobs",
        job_count,
        lambda index: _copy_job_row(completed if index % 23 else failed, index, now - interval * (index + 1)),
    )
    if len((await stack.tenant.call("GET", "/v1/jobs?limit=50"))["data"]) < 50:
        raise RuntimeError("the copied rows are not listed: the store's index keys have changed")


async def measure_read_latency(run: BenchmarkRun) -> None:
    """Every list and console route with 100,000 jobs stored"""
    job_count = run.select_size(100_000, 1000)
    async with open_scope() as scope:
        toml = (
            config.format_model(await scope.serve(MockModel()))
            + config.format_model_job_type("reference")
            + config.format_job_type("unimplemented", [])
        )
        stack = await start_stack(run, scope, toml)
        endpoint = {"url": await scope.serve(MockReceiver()), "topics": ["*"]}
        endpoint_id = (await stack.tenant.call("POST", "/v1/endpoints", endpoint))["endpoint_id"]
        failed_id = await stack.tenant.submit(build_submission("unimplemented"))
        # Real jobs too, for usage totals, cost rows and webhook attempts.
        for name in TENANTS[::-1]:
            api = await stack.add_tenant(name)
            job_id = await api.submit(build_submission("reference"))
        export_id = (await stack.tenant.call("POST", "/v1/exports", {"source": "jobs", "format": "csv"}))["job_id"]
        await stack.wait_until_drained()
        start_time = time.perf_counter()
        await _seed_jobs(stack, job_count, job_id, failed_id)
        run.add_appendix(
            f"Stored jobs: {job_count:,} copies of real rows over {HISTORY_DAYS} days and {len(TENANTS)} tenants, "
            f"written in {time.perf_counter() - start_time:.0f} s. Usage totals hold only the real jobs."
        )

        proxy = Proxy()
        variables = await proxy.start_listeners(stack)
        gate = Api((await start_function(stack, "gate", variables)).send, stack.tenant.key)
        admin = Api((await start_function(stack, "admin", variables)).send, stack.admin.key)
        scan_count = 0
        for name, path in (await routes.discover_get_routes(stack, job_id, endpoint_id, export_id)).items():
            timed_api, proxied_api = (stack.admin, admin) if path.startswith("/admin") else (stack.tenant, gate)
            latency_ms = await routes.measure_median_ms(partial(timed_api.request, "GET", path), run.select_size(7, 1))
            # One warm-up request fills the caches, as in the latency measurement.
            await proxied_api.request("GET", path)
            proxy.take_calls()
            await proxied_api.request("GET", path)
            calls = proxy.take_calls()
            scan_count += sum(call.operation in ("Scan", "ListObjects") for call in calls)
            run.report(
                check_at_most(f"Stored: GET {name}", latency_ms, "ms", 200, summarize_calls(calls) or "no requests")
            )
        run.report(check_at_most(f"With {job_count:,} jobs stored: scans and bucket listings", scan_count, "", 0))
