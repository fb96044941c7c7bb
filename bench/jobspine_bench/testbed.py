"""A stack with the mocks, job types and functions that the tenant isolation measures share."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping

from . import aws, config, template
from .api import Api, build_submission
from .container import QUEUES, Container, start_function, tick_each_minute
from .mocks import Delay, MockModel, RateLimiter, echo_request
from .probes import Probe, ProbeRecorder
from .report import Result, check_at_most
from .run import BenchmarkRun
from .scope import Scope, open_scope
from .stack import RATE_PER_S, Stack, start_stack

SLOW_CALL_S = 30
SLOW_MODELS = ("slow", "slow2", "slow3", "slow4")
QUOTA_PER_S = 10


class Testbed:
    stack: Stack

    def __init__(self, run: BenchmarkRun, scope: Scope) -> None:
        self.run, self.scope, self.probes = run, scope, ProbeRecorder()
        self.containers: defaultdict[str, list[Container]] = defaultdict(list)
        self.slow_model, self.fast_model = Delay(MockModel(), SLOW_CALL_S), Delay(MockModel(), 0.1)
        self.medium_model = Delay(MockModel(), 2)
        self.limited_model = RateLimiter(self.probes.intercept_probes(MockModel(), MockModel(0.2)), QUOTA_PER_S)
        self.limited_service = RateLimiter(self.probes.intercept_probes(echo_request, echo_request), QUOTA_PER_S)

    async def serve_mocks(self, model_limits: str) -> str:
        """Returns the configuration. Each model has its own origin, and a job type of its name that calls it once."""
        delays = dict.fromkeys(SLOW_MODELS, self.slow_model) | {"fast": self.fast_model, "medium": self.medium_model}
        models = {name: self.probes.intercept_probes(MockModel(), delay) for name, delay in delays.items()}
        toml = ""
        for name, handler in (models | {"limited": self.limited_model}).items():
            toml += config.format_model(await self.scope.serve(handler), name, model_limits * (name == "limited"))
            toml += config.format_job_type(name, [config.build_model_step("input.text", name)])
        each: config.Step = {"for_each": "input.items"}
        map_step = each | config.build_model_step("item", "fast") | {"concurrency": 64}
        text_steps: list[config.Step] = [{"value": f"input.text ~ '{index}'"} for index in range(100)]
        chained_steps: list[config.Step] = [{"value": f"steps.s{index} ~ 'x'"} for index in range(99)]
        job_types: dict[str, list[config.Step]] = {
            **{f"each_{name}": [each | config.build_model_step("item", name)] for name in SLOW_MODELS},
            "service": [{"http": await self.scope.serve(self.limited_service)}],
            "sleeps": [each | {"sleep": "2h"}],
            "json_items": [
                map_step | config.build_model_step("input.text", "fast") | {"output_schema": {"type": "object"}}
            ],
            "small_maps": [map_step, map_step],
            "long_system": [map_step | {"system": "{{ input.text }}"}],
            "steps": [text_steps[0], *chained_steps],
            "retained_steps": [*text_steps, {"value": " + ".join(f"(steps.s{i} | length)" for i in range(100))}],
        }
        return toml + "".join(config.format_job_type(name, steps) for name, steps in job_types.items())

    async def add_tenant(self, name: str, **limits: object) -> Api:
        """Returns a client of the gate inside `jobspine dev`, which serves concurrent requests."""
        api = await self.stack.add_tenant(name)
        await self.stack.admin.call("PUT", f"/admin/v1/tenants/{name}", {"rate_per_s": RATE_PER_S} | limits)
        return api

    async def add_quiet_tenant(self, name: str = "quiet") -> Api:
        """Returns a client of a new container of the real gate, for a tenant with the default limits."""
        return Api((await self.start_container("gate")).send, (await self.stack.add_tenant(name)).key)

    def create_job_probe(self, api: Api, job_type: str) -> Probe:
        return self.probes.create_probe(lambda marker: api.submit(build_submission(job_type, {"text": marker})))

    async def start_container(self, name: str, overrides: Mapping[str, str] | None = None) -> Container:
        container = await start_function(self.stack, name, overrides, enforce_limits=True)
        self.containers[name].append(container)
        return container

    async def start_consumers(self, name: str, overrides: Mapping[str, str] | None = None) -> None:
        """Starts the deployed number of containers of a function in `QUEUES`, and one scheduler."""
        assert name in QUEUES
        for _ in range(template.get_max_concurrency(name)):
            await self.start_container(name, overrides)
        if "scheduler" not in self.containers:
            self.scope.start_task(tick_each_minute(await self.start_container("scheduler")))

    async def start_workers(self, overrides: Mapping[str, str] | None = None) -> None:
        quick_overrides = {"JOBSPINE_JOBS_PER_WORKER": "16"} if self.run.is_quick else {}
        await self.start_consumers("worker", {**quick_overrides, **(overrides or {})})

    async def wait_until_drained(self, timeout_s: float) -> None:
        """Returns after `timeout_s` even if jobs are unfinished, which `count_outcomes` then shows."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.stack.wait_until_drained(), timeout_s)

    async def count_outcomes(self, tenant: str | None = None) -> Counter[str]:
        """Counts the jobs of `tenant`, or of all but the quiet tenants, by failure code (upper case) or else status."""
        rows = await aws.scan_table(self.stack.dynamodb, "jobs", "tenant", "status", "failure_code")
        rows = [row for row in rows if (row["tenant"] == tenant if tenant else not row["tenant"].startswith("quiet"))]
        return Counter(row.get("failure_code", row["status"]) for row in rows)

    async def describe_waits(self) -> str:
        """Summarizes the `waits` of the operator's overview, which show the limit that a load has reached."""
        counts = Counter[str]()
        for wait in (await self.stack.admin.call("GET", "/admin/v1/overview")).get("waits", []):
            counts[wait["resource"]] += wait["count"]
        return f"waits: {format_counts(counts)}"

    def count_log_lines(self, function: str, text: str) -> int:
        logs = (container.process.log.read_text(errors="replace") for container in self.containers[function])
        return sum(text in line for log in logs for line in log.splitlines())

    async def count_outages(self) -> int:
        """Counts the outages in the overview now, and the `ModelDown` metric lines since the workers started."""
        overview = await self.stack.admin.call("GET", "/admin/v1/overview")
        return len(overview["outages"]) + self.count_log_lines("worker", '"ModelDown"')

    def check_peak_memory(self, label: str, function: str, note: str = "", limit_mb: int | None = None) -> Result:
        """Checks the largest container of `function` against `limit_mb`, which defaults to its MemorySize."""
        containers, size_mb = self.containers[function], template.get_memory_mb(function)
        cap = f"under a {size_mb:,} MB cgroup" if containers[0].has_memory_cap else "not capped: no writable cgroup"
        peak_mb = max(container.get_peak_memory_mb() for container in containers)
        return check_at_most(label, peak_mb, "MB", limit_mb or size_mb, f"{cap}; {note}" if note else cap)


@contextlib.asynccontextmanager
async def open_testbed(
    run: BenchmarkRun, extra_config: str = "", *, model_limits: str = "", services_only: bool = True
) -> AsyncIterator[Testbed]:
    """`model_limits` is added to the table `[models.limited]`."""
    async with open_scope() as scope:
        testbed = Testbed(run, scope)
        toml = await testbed.serve_mocks(model_limits) + extra_config
        testbed.stack = await start_stack(run, scope, toml, services_only=services_only)
        yield testbed


def format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"


def count_failures(outcomes: Counter[str]) -> int:
    return sum(count for outcome, count in outcomes.items() if outcome.isupper())


async def wait_until_stable(get_count: Callable[[], int], timeout_s: float = 12) -> None:
    """Returns once `get_count` is positive and unchanged for a second, or after `timeout_s`."""
    deadline, previous_count = time.perf_counter() + timeout_s, 0
    while time.perf_counter() < deadline and (get_count() == 0 or get_count() != previous_count):
        previous_count = get_count()
        await asyncio.sleep(1)
