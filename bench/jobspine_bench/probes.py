"""Measures a quiet tenant's latency, from its request to the first observable effect of that request."""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from statistics import median

from .report import Result, check_at_most
from .run import BenchmarkRun
from .web import Handler, Message

START_TARGET_S = 3
THROTTLED_START_TARGET_S = 10
# Uneven, so that probes fall on different phases of a container's periodic scan.
_PAUSES_S = (0.05, 0.9, 0.3, 1.2, 0.6)
_MARKER = re.compile(rb"quiet-probe-\d+")
# Longer bodies belong to a load, and are not searched for a marker.
_MAX_PROBE_BYTES = 1000

Probe = Callable[[], Awaitable[object]]


class ProbeRecorder:
    """Detects when a probe's marker arrives at a mock."""

    def __init__(self) -> None:
        self._arrivals: dict[bytes, asyncio.Event] = {}

    def intercept_probes(self, probe_handler: Handler, load_handler: Handler) -> Handler:
        async def handle_request(request: Message) -> Message:
            if len(request.body) > _MAX_PROBE_BYTES or not (marker := _MARKER.search(request.body)):
                return await load_handler(request)
            self._arrivals[marker[0]].set()
            return await probe_handler(request)

        return handle_request

    def create_probe(self, send_marker: Callable[[str], Awaitable[object]]) -> Probe:
        """The probe passes a new marker to `send_marker`, and returns when a mock receives that marker."""

        async def run_probe() -> None:
            marker, arrival = f"quiet-probe-{len(self._arrivals)}", asyncio.Event()
            self._arrivals[marker.encode()] = arrival
            # Shielded, because a container cannot abandon an invocation when the probe times out.
            await asyncio.shield(send_marker(marker))
            await arrival.wait()

        return run_probe


async def sample_latencies(
    run: BenchmarkRun, probe: Probe, should_continue: Callable[[], bool] = lambda: False, min_count: int = 5
) -> list[float]:
    """Runs `min_count` sequential probes, and more while `should_continue`. A probe that times out is the last."""
    latencies_s: list[float] = []
    pauses_s, timeout_s = itertools.cycle(_PAUSES_S), get_probe_timeout_s(run)
    while len(latencies_s) < run.select_size(min_count, min(min_count, 2)) or should_continue():
        await asyncio.sleep(next(pauses_s))
        start_time = time.perf_counter()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(probe(), timeout_s)
            latencies_s.append(time.perf_counter() - start_time)
            continue
        return [*latencies_s, timeout_s]
    return latencies_s


def get_probe_timeout_s(run: BenchmarkRun) -> int:
    return run.select_size(20, 11)


def check_latencies(run: BenchmarkRun, label: str, latencies_s: list[float], target_s: float, note: str = "") -> Result:
    result = check_at_most(label, max(latencies_s), "s", target_s)
    summary = f"worst of {len(latencies_s)} probes, median {median(latencies_s):.2f} s"
    if max(latencies_s) >= get_probe_timeout_s(run):
        summary = f"a lower bound, because a probe timed out; {summary}"
    return replace(result, note=f"{summary}; {note}" if note else summary)
