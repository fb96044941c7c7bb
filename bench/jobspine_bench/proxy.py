"""A reverse proxy for the stores that counts requests, adds latency or terminates TLS."""

import asyncio
import math
import ssl
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from .stack import Stack
from .web import Client, Message

SERVICES = ("DYNAMODB", "S3", "SQS", "SECRETS_MANAGER")


@dataclass(slots=True)
class Call:
    service: str
    operation: str
    start_time: float
    end_time: float = math.inf
    # Set by a `Relay` that parses the request.
    subject: str = ""
    read_units: float = 0
    write_units: float = 0
    index_write_units: float = 0
    message_count: int = 0


Relay = Callable[[Call, Client, Message], Awaitable[Message]]


async def forward_request(_: Call, store: Client, request: Message) -> Message:
    return await store.send(request)


def _get_operation(request: Message) -> str:
    if target := request.headers.get("x-amz-target"):
        return target.rpartition(".")[2]
    return "ListObjects" if "list-type=" in request.path else f"{request.method.title()}Object"


class Proxy:
    def __init__(self, delay_s: Callable[[Call], float] = lambda _: 0, relay: Relay = forward_request) -> None:
        self.delay_s, self._relay = delay_s, relay
        self.calls: list[Call] = []

    async def start_listeners(
        self, stack: Stack, tls: ssl.SSLContext | None = None, services: Iterable[str] = SERVICES
    ) -> dict[str, str]:
        """Starts a listener per service and returns the environment variables that route a function through them."""
        variables = {}
        for service in services:
            name = f"AWS_ENDPOINT_URL_{service}"
            store = stack.scope.create_client(stack.variables[name])
            variables[name] = await stack.scope.serve(partial(self._forward, service, store), tls)
        return variables

    async def _forward(self, service: str, store: Client, request: Message) -> Message:
        call = Call(service, _get_operation(request), time.perf_counter())
        self.calls.append(call)
        response = await self._relay(call, store, request)
        if delay_s := self.delay_s(call):
            await asyncio.sleep(delay_s)
        call.end_time = time.perf_counter()
        return response

    def take_calls(self) -> list[Call]:
        calls, self.calls = self.calls, []
        return calls


def summarize_calls(calls: list[Call], divisor: int = 1) -> str:
    counts = Counter(call.operation for call in calls)
    return ", ".join(f"{round(count / divisor, 2):g} {operation}" for operation, count in counts.most_common())
