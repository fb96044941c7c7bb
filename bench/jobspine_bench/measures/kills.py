"""Job recovery after repeated `kill -9`s of the whole embedded stack."""

import asyncio
import contextlib
import random
from collections import Counter

from .. import config
from ..api import TEXT, Api, build_submission
from ..mocks import MockModel
from ..report import Result, check_at_most
from ..run import BenchmarkRun
from ..scope import open_scope, run_concurrently
from ..stack import start_stack


async def measure_crash_recovery(run: BenchmarkRun) -> None:
    """1,000 jobs through 50 kill -9s of `jobspine dev`"""
    job_count, kill_count = run.select_size(1000, 20), run.select_size(50, 2)
    rng, model = random.Random(1), MockModel(0.1)
    accepted: dict[int, str] = {}

    async def submit_pending_jobs(api: Api, end_index: int) -> None:
        """Submits each job below `end_index` that has not received a 202, reusing its idempotency key."""
        pending_indexes = [index for index in range(end_index) if index not in accepted]

        async def submit_job(position: int) -> None:
            headers = {"idempotency-key": f"job-{pending_indexes[position]}"}
            with contextlib.suppress(OSError, EOFError):
                response = await api.call("POST", "/v1/jobs", build_submission("three"), headers)
                accepted[pending_indexes[position]] = response["job_id"]

        await run_concurrently(len(pending_indexes), 4, submit_job)

    async with open_scope() as scope:
        stack = await start_stack(
            run, scope, config.format_model(await scope.serve(model)) + config.format_model_job_type("three")
        )
        for kill_number in range(1, kill_count + 1):
            submit_task = scope.start_task(submit_pending_jobs(stack.tenant, job_count * kill_number // kill_count))
            # A short uptime interrupts submits; a longer one interrupts steps, envelope writes and recovery.
            await asyncio.sleep(rng.uniform(0.02, rng.choice((0.5, 2))))
            await stack.process.kill()
            await submit_task
            await stack.start()
        await submit_pending_jobs(stack.tenant, job_count)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stack.wait_until_drained(), run.select_size(300, 60))
        verifier, outcomes = await stack.create_verifier(), Counter[str]()
        for job_id in accepted.values():
            try:
                job = await stack.tenant.call("GET", f"/v1/jobs/{job_id}")
            except RuntimeError:
                job = {"status": "unreadable"}
            if job["status"] == "completed":
                verifier.verify(job, TEXT)
            outcomes[job.get("failure", {}).get("code", job["status"])] += 1
    failed_count = sum(count for outcome, count in outcomes.items() if outcome.isupper())
    label = f"{job_count:,} jobs through {kill_count} kills"
    note = f"verified; {model.call_count:,} model calls for {3 * job_count:,} steps"
    run.report(Result(f"{label}: completed", outcomes["completed"], "jobs", note=note))
    run.report(Result(f"{label}: failed", failed_count, "jobs", note=str(dict(outcomes))))
    run.report(
        check_at_most(
            f"{label}: lost", job_count - outcomes["completed"] - failed_count, "jobs", 0, "missing, or never ended"
        )
    )
