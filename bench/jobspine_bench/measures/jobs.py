"""End-to-end job throughput on the embedded stack, compared with other durable execution engines."""

import json
import time
from statistics import median

from .. import config, peers
from ..api import TEXT, build_submission
from ..report import compare_to_baseline, format_number
from ..run import BenchmarkRun
from ..scope import open_scope, run_concurrently
from ..stack import start_stack

# The same concurrency as peer_jobs.py.
IN_FLIGHT = 32


async def _measure_jobspine(run: BenchmarkRun) -> tuple[float, float]:
    async with open_scope() as scope:
        stack = await start_stack(run, scope, config.format_value_job_type("reference"))
        verifier, body = await stack.create_verifier(), build_submission("reference")

        async def time_jobs(job_count: int, concurrency: int) -> float:
            async def run_job(_: int) -> None:
                verifier.verify(await stack.tenant.wait_for_completion(await stack.tenant.submit(body)), TEXT)

            start_time = time.perf_counter()
            await run_concurrently(job_count, concurrency, run_job)
            return time.perf_counter() - start_time

        latency_ms = median([await time_jobs(1, 1) for _ in range(run.select_size(41, 3))]) * 1000
        job_count = run.select_size(960, IN_FLIGHT)
        return median(
            [job_count / await time_jobs(job_count, IN_FLIGHT) for _ in range(run.select_size(3, 1))]
        ), latency_ms


async def _measure_peer(run: BenchmarkRun, name: str, round_count: int) -> dict[str, float]:
    if not run.baseline_directory:
        return {}
    command = [
        peers.ensure_python(),
        run.baseline_directory / "peer_jobs.py",
        name,
        f"--jobs={run.select_size(320, IN_FLIGHT)}",
    ]
    async with open_scope() as scope:
        variables = {"PATH": peers.ensure_temporal_in_path()}
        samples = [json.loads(await scope.run([*map(str, command)], variables)) for _ in range(round_count)]
    return {key: median(sample[key] for sample in samples) for key in ("jobs_per_s", "p50_ms")}


async def measure_throughput(run: BenchmarkRun) -> None:
    """Reference jobs a second, and submit to result, against DBOS and Temporal"""
    rate, latency_ms = await _measure_jobspine(run)
    # Temporal is run once: it takes half a minute, and its rate is too low to affect the target.
    dbos, temporal = await _measure_peer(run, "dbos", run.select_size(3, 1)), await _measure_peer(run, "temporal", 1)

    def format_peer_results(key: str) -> str:
        return f"DBOS {format_number(dbos[key])}, Temporal {format_number(temporal[key])}" if dbos else ""

    best_peer_rate = max(dbos["jobs_per_s"], temporal["jobs_per_s"]) if dbos else None
    run.report(
        compare_to_baseline(
            "Reference jobs, to a verified envelope",
            rate,
            "jobs/s",
            best_peer_rate,
            2,
            format_peer_results("jobs_per_s"),
        )
    )
    run.report(
        compare_to_baseline(
            "Submit to result, one at a time",
            latency_ms,
            "ms",
            temporal.get("p50_ms"),
            10,
            format_peer_results("p50_ms"),
        )
    )
