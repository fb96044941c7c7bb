"""One tenant's backlog: the queue time it causes for another tenant, and the SQS messages sent to drain it."""

import asyncio
import time
from datetime import datetime
from statistics import median

from .. import config
from ..api import Api, build_submission
from ..container import start_function, tick_each_minute
from ..mocks import MockModel
from ..proxy import Call, Proxy
from ..report import Result, check_at_most
from ..run import BenchmarkRun
from ..scope import open_scope, run_concurrently, wait_until
from ..stack import start_stack
from ..web import Client, Message

GATE_COUNT = 4


async def _count_messages(call: Call, store: Client, request: Message) -> Message:
    if call.operation.startswith("SendMessage") and (sent := request.json())["QueueUrl"].endswith("/jobs"):
        call.message_count = len(sent.get("Entries", [sent]))
    return await store.send(request)


async def measure_backlog(run: BenchmarkRun) -> None:
    """20,000 jobs waiting for two containers: another tenant's queue time, and SQS messages per job"""
    job_count, probe_count, model = run.select_size(20_000, 150), run.select_size(5, 1), MockModel(2)
    async with open_scope() as scope:
        toml = config.format_model(await scope.serve(model)) + config.format_model_job_type("one", 1)
        stack, proxy = await start_stack(run, scope, toml, services_only=True), Proxy(relay=_count_messages)
        variables = await proxy.start_listeners(stack, services=["SQS"])
        gates = [
            Api((await start_function(stack, "gate", variables)).send, stack.tenant.key) for _ in range(GATE_COUNT)
        ]
        await run_concurrently(
            job_count, GATE_COUNT, lambda index: gates[index % GATE_COUNT].submit(build_submission("one"))
        )
        other_tenant = Api(gates[0].send, (await stack.add_tenant("other")).key)

        start_time = time.perf_counter()
        for _ in range(2):
            await start_function(
                stack, "worker", variables | ({"JOBSPINE_JOBS_PER_WORKER": "10"} if run.is_quick else {})
            )
        scope.start_task(tick_each_minute(await start_function(stack, "scheduler", variables)))
        await wait_until(lambda: model.call_count > job_count // 20, "the workers to be busy")
        queue_times_s = []
        for _ in range(probe_count):
            job_id = await other_tenant.submit(build_submission("one"))
            await other_tenant.wait_for_completion(job_id)
            job = await stack.admin.call("GET", f"/admin/v1/jobs/{job_id}")
            created_at, started_at = (datetime.fromisoformat(job[field]) for field in ("created_at", "started_at"))
            queue_times_s.append((started_at - created_at).total_seconds())
        queued_count = max(0, job_count - model.call_count)
        note = f"to its first claim; max {max(queue_times_s):.1f} s; {queued_count:,} jobs still queued afterwards"
        run.report(
            Result(f"Behind {job_count:,} jobs: another tenant's queue time", median(queue_times_s), "s", note=note)
        )

        await asyncio.wait_for(stack.wait_until_drained(), 1200)
        failed_jobs = (await stack.admin.call("GET", "/admin/v1/jobs?status=failed"))["data"]
        if failed_jobs:
            raise RuntimeError(f"jobs failed; first failure: {failed_jobs[0]['failure']}")
        messages_per_job = sum(call.message_count for call in proxy.calls) / (job_count + probe_count)
        note = f"drained in {time.perf_counter() - start_time:.0f} s, with {model.call_count:,} calls of 2 s"
        run.report(check_at_most(f"A backlog of {job_count:,}: SQS messages per job", messages_per_job, "", 1.1, note))
