"""Peak memory of the worker, admin, export, webhook and scheduler functions under their heaviest loads."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from .. import aws, loads
from ..api import Api, build_submission
from ..probes import START_TARGET_S, check_latencies, sample_latencies
from ..run import BenchmarkRun, Measure
from ..testbed import Testbed, format_counts, open_testbed, wait_until_stable

JOB_DETAIL_TARGET_MB = 128


async def _drain_jobs(testbed: Testbed) -> str:
    """Returns the jobs' outcomes. Raises an error if one is unfinished, because the peak is then a lower bound."""
    start_time = time.perf_counter()
    await testbed.wait_until_drained(90)
    outcomes = await testbed.count_outcomes()
    summary = f"{format_counts(outcomes)} in {time.perf_counter() - start_time:.0f} s"
    if any(outcome != "completed" and not outcome.isupper() for outcome in outcomes):
        raise TimeoutError(f"jobs are unfinished: {summary}; {await testbed.describe_waits()}")
    return summary


async def _measure_worker(label: str, queue_load: Callable[[Testbed], Awaitable[None]], run: BenchmarkRun) -> None:
    async def release_calls(testbed: Testbed) -> None:
        """All 30 s calls that are in flight end at once, which is the worst case for their responses."""
        await wait_until_stable(lambda: testbed.slow_model.request_count)
        testbed.slow_model.released.set()

    async with open_testbed(run) as testbed:
        await queue_load(testbed)
        probe = testbed.create_job_probe(await testbed.add_quiet_tenant(), "fast")
        testbed.scope.start_task(release_calls(testbed))
        drain = testbed.scope.start_task(_drain_jobs(testbed))
        # The second worker starts later, so that the first receives the whole load.
        await testbed.start_container("worker")
        await asyncio.sleep(0.5)
        await testbed.start_container("worker")
        latencies_s = await sample_latencies(run, probe, lambda: not drain.done(), min_count=1)
        outcomes = await drain
        run.report(testbed.check_peak_memory(f"Worker: {label}", "worker", outcomes))
        run.report(check_latencies(run, f"Quiet job beside {label}", latencies_s, START_TARGET_S))


async def _measure_job_detail(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        job_input = {"text": "x" * 600_000, "items": list(range(run.select_size(1000, 10)))}
        job_id = await testbed.stack.tenant.submit(build_submission("long_system", job_input))
        await testbed.start_workers()
        label, outcomes = "1,000 items with a 600 KB system prompt", await _drain_jobs(testbed)
        run.report(testbed.check_peak_memory(f"Worker: {label}", "worker", outcomes))
        admin, start_time = (
            Api((await testbed.start_container("admin")).send, testbed.stack.admin.key),
            time.perf_counter(),
        )
        response = await admin.request("GET", f"/admin/v1/jobs/{job_id}")
        note = f"{len(response.body):,} bytes in {time.perf_counter() - start_time:.1f} s"
        run.report(testbed.check_peak_memory(f"Admin: job detail of {label}", "admin", note, JOB_DETAIL_TARGET_MB))


async def _measure_paced_exports(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        await loads.start_paced_exports(testbed)
        await asyncio.sleep(4)
        note = f"{(await testbed.count_outcomes())['running']} started"
        run.report(testbed.check_peak_memory("Export: 10 paced exports", "export", note))


async def _measure_large_parts(run: BenchmarkRun) -> None:
    """One tenant fills a container's four slots, and another can take its reserve slot."""
    toml = '[export_sources.wide]\ntable = "wide"\ntenant_key = "org"\ncolumns = ["text"]\nmax_part_bytes = 33554432\n'
    export_counts, row_count = {"first": 4, "second": 1}, run.select_size(200, 4)
    async with open_testbed(run, toml) as testbed:
        dynamodb, tenants = testbed.stack.dynamodb, list(export_counts)
        await aws.create_tenant_table(dynamodb, "wide")
        for index in range(row_count * len(tenants)):
            item = {"org": {"S": tenants[index % 2]}, "id": {"N": str(index)}, "text": {"S": "x" * 320_000}}
            await aws.call_dynamodb(dynamodb, "PutItem", TableName="wide", Item=item)
        for tenant, export_count in export_counts.items():
            api = await testbed.add_tenant(tenant)
            for _ in range(export_count):
                await api.call("POST", "/v1/exports", {"source": "wide", "format": "csv", "batch": 100})
        await testbed.start_container("export")
        outcomes = await _drain_jobs(testbed)
        run.report(
            testbed.check_peak_memory("Export: five exports with 32 MB parts, one container", "export", outcomes)
        )


async def _measure_webhooks(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        admin = Api((await testbed.start_container("admin")).send, testbed.stack.admin.key)
        await loads.queue_hanging_deliveries(testbed, admin)
        await testbed.start_consumers("webhook")
        # Includes the first attempts' 15 s timeout.
        await asyncio.sleep(run.select_size(17, 1))
        open_file_count = max(container.count_open_files() for container in testbed.containers["webhook"])
        label = "Webhook: 40 events for 100 hanging endpoints"
        run.report(testbed.check_peak_memory(label, "webhook", f"{open_file_count} open files"))


async def _measure_scheduler(run: BenchmarkRun) -> None:
    async with open_testbed(run) as testbed:
        await loads.queue_tenant_backlogs(testbed, run.select_size(500, 10), run.select_size(4000, 50))
        variables = testbed.stack.variables
        sqs = testbed.scope.create_client(variables["AWS_ENDPOINT_URL_SQS"])
        call_queue = partial(aws.call_sqs, sqs, QueueUrl=variables["JOBSPINE_QUEUE_URL_PREFIX"] + "jobs")
        # The sweep skips a queue that has messages.
        while messages := (await call_queue("ReceiveMessage", MaxNumberOfMessages=10)).get("Messages"):
            entries = [
                {"Id": str(index), "ReceiptHandle": each["ReceiptHandle"]} for index, each in enumerate(messages)
            ]
            await call_queue("DeleteMessageBatch", Entries=entries)
        # A message is considered lost after one lease duration.
        scheduler = await testbed.start_container("scheduler", {"JOBSPINE_LEASE_SECONDS": "1"})
        await asyncio.sleep(1)
        await scheduler.invoke({})
        attributes = (await call_queue("GetQueueAttributes", AttributeNames=["All"]))["Attributes"]
        note = f"{int(attributes['ApproximateNumberOfMessages']):,} messages resent"
        run.report(testbed.check_peak_memory("Scheduler: 4,000 lost messages of 500 tenants", "scheduler", note))


CASES: dict[str, Measure] = {
    "worker-large-jobs": partial(_measure_worker, "20 jobs of 4 MB, with 4 MB responses", loads.queue_large_jobs),
    "worker-json-items": partial(_measure_worker, "eight jobs of 1,000 3 KB JSON responses", loads.queue_json_items),
    "worker-small-maps": partial(_measure_worker, "two for_each over 4 MB of small maps", loads.queue_small_maps),
    "worker-steps": partial(_measure_worker, "100 steps of 4 MB", loads.queue_large_steps),
    "worker-retained-steps": partial(_measure_worker, "100 steps of 4 MB, all retained", loads.queue_retained_steps),
    "admin": _measure_job_detail,
    "export-paced": _measure_paced_exports,
    "export-parts": _measure_large_parts,
    "webhook": _measure_webhooks,
    "scheduler": _measure_scheduler,
}
