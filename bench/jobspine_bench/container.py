"""Emulates Lambda for a real function binary: the runtime API, API Gateway events and the SQS trigger."""

import asyncio
import ctypes
import math
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import aws, limits, template
from .scope import Command, Process, Scope
from .stack import Stack
from .web import Message, build_response, to_bytes

QUEUES = {"worker": "jobs", "export": "exports", "webhook": "webhooks"}
# The deployed values of the settings for which `jobspine dev` uses shorter durations.
DEPLOYED_SETTINGS = {"JOBSPINE_LEASE_SECONDS": "60", "JOBSPINE_USAGE_LINGER_MS": "1000"}


class Container:
    process: Process

    def __init__(self, name: str) -> None:
        self.name, self.has_memory_cap = name, False
        # Start and end time of each invocation. The end time of a running invocation is infinity.
        self.invocations: list[tuple[float, float]] = []
        self._events: asyncio.Queue[bytes] = asyncio.Queue()
        self._outcomes: asyncio.Queue[Message] = asyncio.Queue()
        self._is_idle, self._invocation_lock = asyncio.Event(), asyncio.Lock()

    async def start(self, scope: Scope, command: Command, variables: Mapping[str, str]) -> "Container":
        runtime = {
            "AWS_LAMBDA_RUNTIME_API": (await scope.serve(self._handle_runtime_api)).removeprefix("http://"),
            "AWS_LAMBDA_FUNCTION_NAME": self.name,
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(template.get_memory_mb(self.name)),
            "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
        }
        self.process = await scope.spawn(command, {**variables, **runtime})
        self._exit_monitor = scope.start_task(self._fail_on_exit())
        await self._is_idle.wait()
        return self

    async def stop(self) -> None:
        self._exit_monitor.cancel()
        await self.process.kill()

    async def _fail_on_exit(self) -> None:
        code = await self.process.child.wait()
        cause = " (SIGKILL, as sent at a memory cap)" if code == -9 else ""
        raise RuntimeError(f"the {self.name} function exited with code {code}{cause}: {self.process.read_log_tail()}")

    async def _handle_runtime_api(self, request: Message) -> Message:
        if request.method == "POST":
            self._outcomes.put_nowait(request)
            return build_response(status=202)
        self._is_idle.set()
        event = await self._events.get()
        context = {
            "lambda-runtime-aws-request-id": str(uuid.uuid4()),
            "lambda-runtime-deadline-ms": str(time.time_ns() // 10**6 + 900_000),
            "lambda-runtime-invoked-function-arn": f"arn:aws:lambda:us-east-1:000000000000:function:{self.name}",
        }
        return build_response(event, headers=context)

    async def invoke(self, event: object) -> Any:
        """Returns when the function requests its next event, which is when Lambda stops billing."""
        async with self._invocation_lock:
            self._is_idle.clear()
            self._events.put_nowait(to_bytes(event))
            start_time = time.perf_counter()
            self.invocations.append((start_time, math.inf))
            outcome = await self._outcomes.get()
            await self._is_idle.wait()
            self.invocations[-1] = (start_time, time.perf_counter())
        if not outcome.path.endswith("/response"):
            raise RuntimeError(f"the {self.name} function failed: {outcome.body[:300]!r}")
        return outcome.json()

    async def send(self, request: Message) -> Message:
        path, _, query = request.path.partition("?")
        http = {"method": request.method, "path": path, "protocol": "HTTP/1.1", "sourceIp": "127.0.0.1"}
        event = {
            "version": "2.0",
            "routeKey": "$default",
            "rawPath": path,
            "rawQueryString": query,
            "headers": request.headers | {"host": "localhost"},
            "requestContext": {"stage": "$default", "domainName": "localhost", "timeEpoch": 0, "http": http},
            "body": request.body.decode(),
            "isBase64Encoded": False,
        }
        response = await self.invoke(event)
        return build_response((response.get("body") or "").encode(), response["statusCode"])

    def get_cpu_ms(self) -> float:
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.process.child.pid, ctypes.byref(clock)):
            raise RuntimeError(f"the {self.name} function has no CPU clock")
        return time.clock_gettime(clock.value) * 1000

    def get_peak_memory_mb(self) -> float:
        lines = Path(f"/proc/{self.process.child.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024

    def count_open_files(self) -> int:
        return len(list(Path(f"/proc/{self.process.child.pid}/fd").iterdir()))


async def start_function(
    stack: Stack, name: str, overrides: Mapping[str, str] | None = None, *, enforce_limits: bool = False
) -> Container:
    """Starts function `name`. If it has a queue, polls the queue and invokes the function until the scope closes."""
    variables = {
        **stack.variables,
        **DEPLOYED_SETTINGS,
        "JOBSPINE_JOBS_PER_WORKER": str(template.get_jobs_per_worker()),
    }
    variables |= overrides or {}
    container = Container(name)
    command: Command = [stack.run.get_function_path(name)]
    if enforce_limits:
        cgroup = limits.create_memory_cgroup(stack.scope, template.get_memory_mb(name))
        command, container.has_memory_cap = limits.wrap_command(command, cgroup), cgroup is not None
    await container.start(stack.scope, command, variables)
    if name in QUEUES:
        stack.scope.start_task(_poll_queue(stack.scope, container, variables))
    return container


async def _poll_queue(scope: Scope, container: Container, variables: Mapping[str, str]) -> None:
    client = scope.create_client(variables["AWS_ENDPOINT_URL_SQS"])
    url = variables["JOBSPINE_QUEUE_URL_PREFIX"] + QUEUES[container.name]
    while True:
        received = await aws.call_sqs(
            client, "ReceiveMessage", QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=20
        )
        if not (messages := received.get("Messages")):
            continue
        records = [
            {
                "messageId": message["MessageId"],
                "receiptHandle": message["ReceiptHandle"],
                "body": message["Body"],
                "eventSource": "aws:sqs",
            }
            for message in messages
        ]
        response = await container.invoke({"Records": records})
        failed_ids = {failure["itemIdentifier"] for failure in response["batchItemFailures"]}
        receipt_handles = [message["ReceiptHandle"] for message in messages if message["MessageId"] not in failed_ids]
        if receipt_handles:
            entries = [{"Id": str(index), "ReceiptHandle": receipt} for index, receipt in enumerate(receipt_handles)]
            await aws.call_sqs(client, "DeleteMessageBatch", QueueUrl=url, Entries=entries)


async def tick_each_minute(scheduler: Container) -> None:
    while True:
        await asyncio.gather(scheduler.invoke({}), asyncio.sleep(60))
