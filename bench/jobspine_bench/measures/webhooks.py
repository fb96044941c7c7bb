"""Throughput of one webhook container draining a queue of deliveries."""

import asyncio
import time
from statistics import median

from .. import peers
from ..api import Api
from ..container import start_function
from ..mocks import MockReceiver
from ..proxy import Proxy, summarize_calls
from ..report import Result, check_at_least, compare_to_baseline
from ..run import BenchmarkRun
from ..scope import open_scope, run_concurrently, wait_until
from ..stack import Stack, start_stack

ENDPOINT_COUNT = 100


async def _start_peer(stack: Stack) -> None:
    peer = await stack.scope.spawn([peers.ensure_python(), peers.SCRIPTS / "asyncio_sender.py"], stack.variables)
    await wait_until(peer.read_log_tail, "the asyncio sender to start")
    if not peer.read_log_tail().startswith("ready"):
        raise RuntimeError(f"the asyncio sender failed to start: {peer.read_log_tail()}")


async def _time_deliveries(
    run: BenchmarkRun, event_count: int, *, hanging_count: int = 0, use_peer: bool = False, proxy: Proxy | None = None
) -> float:
    """Returns the seconds from the sender's start until every responsive endpoint has received every event."""
    async with open_scope() as scope:
        stack, receiver = (
            await start_stack(run, scope, "[webhooks]\ndisable_after = 1000", services_only=True),
            MockReceiver(),
        )
        url = await scope.serve(receiver)
        for index in range(ENDPOINT_COUNT):
            path = "hang" if index < hanging_count else "respond"
            await stack.tenant.call("POST", "/v1/endpoints", {"url": f"{url}/{path}/{index}", "topics": ["*"]})
        # The real function, because a delivery is stored with its writer's lease.
        admin = Api((await start_function(stack, "admin")).send, stack.admin.key)
        event = {"tenant": "demo", "topic": "order.paid", "payload": {"text": "x" * 500}}
        await run_concurrently(event_count, 1, lambda _: admin.call("POST", "/admin/v1/events", event))
        if use_peer:
            await _start_peer(stack)
        else:
            await start_function(stack, "webhook", await proxy.start_listeners(stack) if proxy else {})
        start_time = time.perf_counter()
        await wait_until(
            lambda: len(receiver.delivery_times) >= event_count * (ENDPOINT_COUNT - hanging_count), "the deliveries", 90
        )
        if proxy:
            # The last attempts are still being recorded.
            await asyncio.sleep(2)
        return max(receiver.delivery_times.values()) - start_time


async def measure_deliveries(run: BenchmarkRun) -> None:
    """Deliveries a second against an asyncio sender, AWS requests for each, and the rate kept when some hang"""
    event_count, jobspine_samples, hanging_samples, baseline_samples = run.select_size(25, 2), [], [], []
    for _ in range(run.select_size(3, 1)):
        jobspine_samples.append(await _time_deliveries(run, event_count))
        hanging_samples.append(await _time_deliveries(run, event_count, hanging_count=10))
        baseline_samples.append(await _time_deliveries(run, event_count, use_peer=True))
    delivery_count, note = event_count * ENDPOINT_COUNT, "50 ms receivers; against aiobotocore and aiohttp"
    run.report(
        compare_to_baseline(
            "Webhooks, one container",
            delivery_count / median(jobspine_samples),
            "deliveries/s",
            delivery_count / median(baseline_samples),
            2,
            note,
        )
    )
    retained_percent = 100 * median(jobspine_samples) / median(hanging_samples)
    run.report(check_at_least("Webhooks: an endpoint's rate kept while 10 of 100 hang", retained_percent, "%", 90))
    # Count requests in a separate run, because the proxy would slow the timed rounds.
    event_count, proxy = run.select_size(10, 1), Proxy()
    await _time_deliveries(run, event_count, proxy=proxy)
    delivery_count = event_count * ENDPOINT_COUNT
    note = f"by the sender: {summarize_calls(proxy.calls, delivery_count)}"
    run.report(Result("Webhooks: AWS requests for a delivery", len(proxy.calls) / delivery_count, note=note))
