"""Mocks of a model provider and a webhook receiver, and handlers that delay or throttle another handler."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from .web import Handler, Message, build_response


class MockModel:
    """An OpenAI-compatible chat completions endpoint that echoes the prompt."""

    def __init__(self, delay_s: float = 0) -> None:
        self.delay_s, self.call_count, self.in_flight_count = delay_s, 0, 0
        self.responses_enabled = asyncio.Event()
        self.responses_enabled.set()

    async def __call__(self, request: Message) -> Message:
        self.call_count += 1
        self.in_flight_count += 1
        await self.responses_enabled.wait()
        await asyncio.sleep(self.delay_s)
        self.in_flight_count -= 1
        text = request.json()["messages"][-1]["content"]
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(text) // 4, "completion_tokens": len(text) // 4}
        request_id = f"req_{self.call_count:032x}"
        return build_response(
            {"id": request_id, "choices": [choice], "usage": usage}, headers={"x-request-id": request_id}
        )


class MockReceiver:
    """Responds after 50 ms. Never responds to paths under /hang."""

    def __init__(self, on_delivery: Callable[[Message], object] = lambda _: None) -> None:
        self._on_delivery = on_delivery
        self.delivery_times: dict[tuple[str, str], float] = {}

    async def __call__(self, request: Message) -> Message:
        if request.path.startswith("/hang"):
            await asyncio.Event().wait()
        await asyncio.sleep(0.05)
        self.delivery_times.setdefault((request.path, request.headers["webhook-id"]), time.perf_counter())
        self._on_delivery(request)
        return build_response()


async def echo_request(request: Message) -> Message:
    return build_response(request.body)


class Delay:
    """Holds each request for `delay_s`, or until `released` is set."""

    def __init__(self, handler: Handler, delay_s: float) -> None:
        self._handler, self._delay_s = handler, delay_s
        self.request_count, self.in_flight_count = 0, 0
        self.released = asyncio.Event()

    async def __call__(self, request: Message) -> Message:
        self.request_count += 1
        self.in_flight_count += 1
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._delay_s):
                await self.released.wait()
        self.in_flight_count -= 1
        return await self._handler(request)


class RateLimiter:
    """Accepts `rate_per_s` requests in each clock second. Others get 429 with `Retry-After: 1` and no other hint."""

    def __init__(self, handler: Handler, rate_per_s: int) -> None:
        self._handler, self._rate_per_s = handler, rate_per_s
        self._second, self._used_count = 0, 0
        self.accepted_times: list[float] = []
        self.rejected_times: list[float] = []
        self.rejected_body_hashes: set[int] = set()

    async def __call__(self, request: Message) -> Message:
        now = time.perf_counter()
        if int(now) != self._second:
            self._second, self._used_count = int(now), 0
        if self._used_count < self._rate_per_s:
            self._used_count += 1
            self.accepted_times.append(now)
            return await self._handler(request)
        self.rejected_times.append(now)
        self.rejected_body_hashes.add(hash(request.body))
        error = {"message": "Rate limit reached for requests", "type": "requests", "code": "rate_limit_exceeded"}
        return build_response({"error": error}, 429, {"retry-after": "1"})
