"""Runs `jobspine dev` in a temporary directory."""

import asyncio
import socket

from . import aws
from .api import Api, Verifier
from .run import BenchmarkRun
from .scope import Scope, wait_until

# High enough that the rate limiter never rejects benchmark requests.
RATE_PER_S = 10_000


class Stack:
    def __init__(self, run: BenchmarkRun, scope: Scope, config: str, services_only: bool) -> None:
        self.run, self.scope = run, scope
        (scope.temp_directory / "jobspine.toml").write_text(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self._command = [str(run.binary_directory / "jobspine"), "dev", f"--port={port}", "--allow-private-webhooks"]
        self._command += ["--services-only"] if services_only else []

    async def start(self) -> None:
        """May be called again once the process has been killed."""
        env_file = self.scope.temp_directory / ".jobspine/env"
        previous_mtime_ns = env_file.exists() and env_file.stat().st_mtime_ns
        self.process = await self.scope.spawn(self._command, {})
        child = self.process.child
        await wait_until(
            lambda: (
                child.returncode is not None or (env_file.exists() and env_file.stat().st_mtime_ns != previous_mtime_ns)
            ),
            "jobspine dev to start",
        )
        if child.returncode is not None:
            raise RuntimeError(f"jobspine dev exited: {self.process.read_log_tail()}")
        self.variables = dict(line.split("=", 1) for line in env_file.read_text().splitlines())
        api_client = self.scope.create_client(self.variables["JOBSPINE_URL"])
        self.tenant = Api(api_client.send, self.variables["JOBSPINE_KEY"])
        self.admin = Api(api_client.send, self.variables["JOBSPINE_ADMIN_KEY"])
        self.dynamodb = self.scope.create_client(self.variables["AWS_ENDPOINT_URL_DYNAMODB"])

    async def create_verifier(self) -> Verifier:
        return Verifier(await self.tenant.call("GET", "/.well-known/jwks.json"))

    async def add_tenant(self, name: str) -> Api:
        return Api(self.tenant.send, (await self.admin.call("POST", "/admin/v1/keys", {"tenant": name}))["key"])

    async def wait_until_drained(self, poll_interval_s: float = 0.2) -> None:
        """Waits until no job is open. Scans the table directly, because polling the API would add load."""
        while (await aws.call_dynamodb(self.dynamodb, "Scan", TableName="jobs", IndexName="open", Limit=1))["Count"]:
            await asyncio.sleep(poll_interval_s)


async def start_stack(run: BenchmarkRun, scope: Scope, config: str, *, services_only: bool = False) -> Stack:
    stack = Stack(run, scope, config, services_only)
    await stack.start()
    await stack.admin.call("PUT", "/admin/v1/tenants/demo", {"rate_per_s": RATE_PER_S})
    return stack
