"""CPU time and AWS round trips of the gate function in isolation."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from statistics import median

from .. import config, peers, tls
from ..api import Api, build_submission
from ..container import Container, start_function
from ..mocks import MockModel
from ..proxy import Call, Proxy, summarize_calls
from ..report import Result, check_at_most, compare_to_baseline
from ..run import BenchmarkRun
from ..scope import open_scope, wait_until
from ..stack import start_stack


async def _measure_container(container: Container, key: str, warm_request_count: int) -> tuple[float, float, float]:
    api, body = Api(container.send, key), build_submission("reference")
    await api.submit(body)
    cold_ms = container.get_cpu_ms()
    for _ in range(warm_request_count):
        await api.submit(body)
    measurements = cold_ms, (container.get_cpu_ms() - cold_ms) / warm_request_count, container.get_peak_memory_mb()
    await container.stop()
    return measurements


async def measure_cpu(run: BenchmarkRun) -> None:
    """The gate's CPU time over TLS, cold and warm, against a boto3 gate"""
    async with open_scope() as scope:
        stack = await start_stack(run, scope, config.format_value_job_type("reference"), services_only=True)
        context, ca_variables = tls.issue_certificates(scope.temp_directory)
        variables, warm_request_count = (
            ca_variables | await Proxy().start_listeners(stack, context),
            run.select_size(50, 3),
        )
        baseline_command = (
            [peers.ensure_python(), run.baseline_directory / "baseline_gate.py"] if run.baseline_directory else None
        )
        if baseline_command:
            queue_url = (await scope.run([*baseline_command, "setup"], stack.variables)).partition("=")[2]
            variables["BASELINE_QUEUE_URL"] = queue_url
        jobspine_samples, baseline_samples = [], []
        # Interleave the samples, so that transient load affects both sides.
        for _ in range(run.select_size(11, 1)):
            jobspine_samples.append(
                await _measure_container(
                    await start_function(stack, "gate", variables), stack.tenant.key, warm_request_count
                )
            )
            if baseline_command:
                container = await Container("gate").start(scope, baseline_command, stack.variables | variables)
                baseline_samples.append(await _measure_container(container, stack.tenant.key, warm_request_count))
    cold_ms, warm_ms, peak_mb = map(median, zip(*jobspine_samples, strict=True))
    baseline_cold_ms, baseline_warm_ms, baseline_peak_mb = [
        median(column) for column in zip(*baseline_samples, strict=True)
    ] or [None] * 3
    run.report(
        compare_to_baseline(
            "Gate, cold: CPU to the first 202", cold_ms, "ms", baseline_cold_ms, 18, "over TLS; against boto3"
        )
    )
    run.report(
        compare_to_baseline(
            "Gate, warm: CPU for a submit", warm_ms, "ms", baseline_warm_ms, 2, "over TLS; against boto3"
        )
    )
    run.report(Result("Gate: peak memory, reference job", peak_mb, "MB", baseline_peak_mb))


def _count_sequential_calls(calls: list[Call]) -> int:
    """Returns the length of the longest sequence of non-overlapping calls."""
    count, previous_end_time = 0, -math.inf
    for call in sorted(calls, key=lambda call: call.end_time):
        if call.start_time >= previous_end_time:
            count, previous_end_time = count + 1, call.end_time
    return count


async def measure_round_trips(run: BenchmarkRun) -> None:
    """AWS round trips in sequence, for a submit and the two polls"""
    async with open_scope() as scope:
        model, proxy = MockModel(), Proxy(lambda _: 0.1)
        model.responses_enabled.clear()
        toml = (
            config.format_model(await scope.serve(model))
            + config.format_value_job_type("reference")
            + config.format_model_job_type("blocked", 1)
        )
        stack = await start_stack(run, scope, toml)
        running_id = await stack.tenant.submit(build_submission("blocked"))
        completed_id = await stack.tenant.submit(build_submission("reference"))
        await stack.tenant.wait_for_completion(completed_id)
        await wait_until(lambda: model.in_flight_count, "the blocked job to run")
        api = Api((await start_function(stack, "gate", await proxy.start_listeners(stack))).send, stack.tenant.key)
        cases: list[tuple[str, int, Callable[[], Awaitable[object]]]] = [
            ("submit", 4, lambda: api.submit(build_submission("reference"))),
            ("poll of a running job", 1, lambda: api.call("GET", f"/v1/jobs/{running_id}")),
            ("poll of a completed job", 2, lambda: api.call("GET", f"/v1/jobs/{completed_id}")),
        ]
        for name, target, request in cases:
            await request()
            samples = []
            for _ in range(run.select_size(3, 1)):
                # The first request of a second has to write the rate counter, so it is the worst warm case.
                await asyncio.sleep(1)
                proxy.take_calls()
                await request()
                samples.append(proxy.take_calls())
            calls = sorted(samples, key=_count_sequential_calls)[len(samples) // 2]
            run.report(
                check_at_most(
                    f"Round trips in sequence: {name}",
                    _count_sequential_calls(calls),
                    "",
                    target,
                    summarize_calls(calls),
                )
            )
