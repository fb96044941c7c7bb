"""The cost of a million reference jobs, extrapolated from all requests in a steady-state window."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import astuple, dataclass

from .. import config, prices, template
from ..api import TEXT, Api, build_submission
from ..capacity import CapacityMeter
from ..container import QUEUES, Container, start_function, tick_each_minute
from ..mocks import MockModel, MockReceiver
from ..proxy import Call, Proxy
from ..report import Result, check_at_most, format_number
from ..run import BenchmarkRun
from ..scope import open_scope
from ..stack import Stack, start_stack
from ..web import Message

JOBS_PER_S = 10
# Lambda bills the time spent waiting for a store, and loopback has almost none.
LATENCY_S = {"DYNAMODB": 0.005, "S3": 0.025, "SQS": 0.010, "SECRETS_MANAGER": 0.020}
# An SQS trigger keeps five 20 s polls open, even on an empty queue.
IDLE_POLLS_PER_S = 5 / 20
# The memory size at which Lambda allocates one full vCPU.
CORE_MB = 1769
ASSUMPTIONS = (
    "Each of the three calls sends 2 KB and gets 2 KB. The real functions ran at the template's defaults, with 5 ms "
    "added to DynamoDB, 25 ms to S3, 10 ms to SQS and 20 ms to Secrets Manager. Lambda time is each invocation's wall "
    "time, plus the wait for CPU that its memory size implies (a whole core at 1,769 MB), at arm64 prices. Write units "
    "are computed from item sizes and the template's indexes. Idle polls are computed. Storage, backups, logs, data "
    "transfer, monthly fees and the model are left out."
)


@dataclass
class LineItem:
    requests: float = 0
    read_units: float = 0
    write_units: float = 0
    index_write_units: float = 0
    gb_seconds: float = 0
    cost_usd: float = 0


class ContainerPool:
    """Containers of every function except admin, behind one metering proxy."""

    def __init__(self, stack: Stack, variables: dict[str, str]) -> None:
        self._stack, self._variables = stack, variables
        self.containers: list[Container] = []
        self._idle_gates: list[Container] = []

    async def add_container(self, name: str) -> Container:
        self.containers.append(container := await start_function(self._stack, name, self._variables))
        return container

    async def send(self, request: Message) -> Message:
        """Like Lambda, starts another gate only when all are busy."""
        gate = self._idle_gates.pop() if self._idle_gates else await self.add_container("gate")
        response = await gate.send(request)
        self._idle_gates.append(gate)
        return response

    def get_cpu_ms(self) -> dict[Container, float]:
        return {container: container.get_cpu_ms() for container in self.containers}


def _compute_store_costs(calls: list[Call], seconds: float) -> dict[str, LineItem]:
    lines: defaultdict[str, LineItem] = defaultdict(LineItem)
    for call in calls:
        line = lines[f"{call.service} {call.operation} {call.subject}".strip()]
        line.requests += 1
        line.read_units += call.read_units
        line.write_units += call.write_units
        line.index_write_units += call.index_write_units
        line.cost_usd += prices.get_call_price(call)
    poll_count = IDLE_POLLS_PER_S * len(QUEUES) * seconds
    return lines | {"SQS idle polls of the triggers": LineItem(poll_count, cost_usd=poll_count * prices.SQS_REQUESTS)}


def _compute_lambda_costs(cpu_ms: dict[Container, float], start_time: float, end_time: float) -> dict[str, LineItem]:
    lines: defaultdict[str, LineItem] = defaultdict(LineItem)
    for container, used_ms in cpu_ms.items():
        memory_mb = template.get_memory_mb(container.name)
        overlaps = [min(end, end_time) - max(start, start_time) for start, end in container.invocations]
        seconds = sum(math.ceil(overlap * 1000) / 1000 for overlap in overlaps if overlap > 0)
        seconds += used_ms / 1000 * max(0, CORE_MB / memory_mb - 1)
        # Billed time cannot exceed the window, even for a CPU-throttled container.
        gb_seconds = min(seconds, end_time - start_time) * memory_mb / 1024
        count = sum(start_time <= start < end_time for start, _ in container.invocations)
        line = lines[f"LAMBDA {container.name}, {memory_mb} MB"]
        line.requests += count
        line.gb_seconds += gb_seconds
        line.cost_usd += count * prices.INVOCATIONS + gb_seconds * prices.GB_SECONDS
        caller = {"gate": ("HTTP API", prices.API_REQUESTS), "scheduler": ("Schedule", prices.SCHEDULER_TICKS)}
        if container.name in caller:
            name, price = caller[container.name]
            lines[name].requests += count
            lines[name].cost_usd += count * price
    return lines


def _report_costs(
    run: BenchmarkRun, lines: dict[str, LineItem], job_count: float, ended_job_count: int, requests: int
) -> None:
    total = LineItem(*map(sum, zip(*map(astuple, lines.values()), strict=True)))
    rows = ["| for each job | requests | read units | write units | index write units | GB-s | $ a million |"]
    rows.append("|---" * 7 + "|")
    for name, line in [*sorted(lines.items(), key=lambda entry: -entry[1].cost_usd), ("Total", total)]:
        rows.append(
            f"| {name} | " + " | ".join(f"{value / job_count:.3f}" if value else "" for value in astuple(line)) + " |"
        )
    run.add_appendix("\n".join(["The bill. " + ASSUMPTIONS, "", *rows]))
    # Delayed work runs after the window, so the cost would be underestimated.
    if abs(ended_job_count - job_count) > job_count / 50 and not run.is_quick:
        raise RuntimeError(
            f"no steady state: {format_number(job_count)} jobs started in the window, but {ended_job_count} ended"
        )
    note = f"counted over {format_number(job_count)} jobs; Lambda durable functions cost about $93 at list prices"
    run.report(check_at_most("The bill for a million reference jobs", total.cost_usd / job_count, "USD", 45, note))
    run.report(Result("Write units for a job, with indexes", (total.write_units + total.index_write_units) / job_count))
    run.report(Result("Requests to the stores for a job", requests / job_count))


async def measure_cost(run: BenchmarkRun) -> None:
    """The bill for a million reference jobs, counted at ten a second"""
    # The window contains one scheduler tick, and starts after the first jobs have ended.
    call_s, warm_up_s, window_s = run.select_size(5, 1), run.select_size(20, 6), run.select_size(60, 6)
    async with open_scope() as scope:
        toml = config.format_model(await scope.serve(MockModel(call_s))) + config.format_model_job_type("reference")
        stack = await start_stack(run, scope, toml, services_only=True)
        proxy = Proxy(lambda call: LATENCY_S[call.service], CapacityMeter())
        pool, verifier = ContainerPool(stack, await proxy.start_listeners(stack)), await stack.create_verifier()
        for name in QUEUES:
            for _ in range(template.get_max_concurrency(name)):
                await pool.add_container(name)
        scope.start_task(tick_each_minute(await pool.add_container("scheduler")))
        api = Api(pool.send, stack.tenant.key)
        verified_at: list[float] = []

        async def poll_job(notification: Message) -> None:
            verifier.verify(await api.call("GET", f"/v1/jobs/{notification.json()['job_id']}"), TEXT)
            verified_at.append(time.perf_counter())

        webhook_url = await scope.serve(MockReceiver(lambda notification: scope.start_task(poll_job(notification))))
        body, start = build_submission("reference", webhook_url=f"{webhook_url}/jobs"), time.perf_counter()

        async def generate_load(from_s: int, to_s: int) -> None:
            for count in range(from_s * JOBS_PER_S, to_s * JOBS_PER_S):
                scope.start_task(api.submit(body))
                await asyncio.sleep(start + (count + 1) / JOBS_PER_S - time.perf_counter())

        await generate_load(0, warm_up_s)
        start_time, cpu_before = time.perf_counter(), pool.get_cpu_ms()
        await generate_load(warm_up_s, warm_up_s + window_s)
        end_time, cpu_ms = (
            time.perf_counter(),
            {container: ms - cpu_before.get(container, 0) for container, ms in pool.get_cpu_ms().items()},
        )
        # Wait for the capacity units of in-flight calls to be recorded.
        await asyncio.sleep(0.5)
        calls = [call for call in proxy.calls if start_time <= call.start_time < end_time]
        lines = _compute_store_costs(calls, end_time - start_time) | _compute_lambda_costs(cpu_ms, start_time, end_time)
        for name in ("worker", "webhook", "scheduler"):
            peak_mb = max(container.get_peak_memory_mb() for container in pool.containers if container.name == name)
            run.report(
                check_at_most(f"Peak memory at ten jobs a second: {name}", peak_mb, "MB", template.get_memory_mb(name))
            )
    _report_costs(
        run,
        lines,
        window_s * JOBS_PER_S,
        sum(start_time <= timestamp < end_time for timestamp in verified_at),
        len(calls),
    )
