"""Owns a measure's processes, servers and tasks, and stops them before the next measure starts."""

import asyncio
import contextlib
import os
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import web

Command = Sequence[str | Path]


def build_environment(variables: Mapping[str, str], home: Path) -> dict[str, str]:
    """Nothing else is inherited, so no AWS profile, proxy or deployed stack can be reached by accident."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true", **variables}


class Process:
    def __init__(self, child: asyncio.subprocess.Process, log: Path) -> None:
        self.child, self.log = child, log

    def read_log_tail(self) -> str:
        return self.log.read_text(errors="replace")[-800:]

    async def kill(self) -> None:
        if self.child.returncode is None:
            # The child is a process group leader, so this also kills its descendants.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, 9)
        await self.child.wait()


class Scope:
    def __init__(self, temp_directory: Path, exit_stack: contextlib.AsyncExitStack, group: asyncio.TaskGroup) -> None:
        self.temp_directory, self._exit_stack, self._group = temp_directory, exit_stack, group
        self.tasks: set[asyncio.Task[Any]] = set()

    def start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs `coroutine` as a task. An exception in it fails the measure."""
        task = self._group.create_task(coroutine)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def spawn(self, command: Command, variables: Mapping[str, str]) -> Process:
        if not Path(command[0]).exists():
            raise FileNotFoundError(f"{command[0]} is missing: build it, or see --bin and --functions")
        with tempfile.NamedTemporaryFile(dir=self.temp_directory, suffix=".log", delete=False) as log:
            child = await asyncio.create_subprocess_exec(
                *map(str, command),
                env=build_environment({"TMPDIR": str(self.temp_directory), **variables}, self.temp_directory),
                cwd=self.temp_directory,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log.fileno(),
                stderr=log.fileno(),
                start_new_session=True,
            )
        process = Process(child, Path(log.name))
        self._exit_stack.push_async_callback(process.kill)
        return process

    async def run(self, command: Command, variables: Mapping[str, str] | None = None) -> str:
        """Runs `command` to completion and returns the last line of its output."""
        process = await self.spawn(command, variables or {})
        if await process.child.wait():
            raise RuntimeError(f"{' '.join(map(str, command))} failed: {process.read_log_tail()}")
        return process.log.read_text().strip().rpartition("\n")[2]

    async def serve(self, handler: web.Handler, tls: ssl.SSLContext | None = None) -> str:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            coroutine = web.serve_connection(handler, reader, writer)
            try:
                self.start_task(coroutine)
            except RuntimeError:  # The scope is closing.
                coroutine.close()
                writer.close()

        server = await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls, backlog=2048)
        self._exit_stack.callback(server.close)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    def add_cleanup(self, callback: Callable[[], object]) -> None:
        """`callback` runs when the scope closes, after every process that is spawned later has been killed."""
        self._exit_stack.callback(callback)

    def create_client(self, url: str) -> web.Client:
        return self._exit_stack.enter_context(contextlib.closing(web.Client(url)))


@contextlib.asynccontextmanager
async def open_scope() -> AsyncIterator[Scope]:
    async with contextlib.AsyncExitStack() as exit_stack:
        temp_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="jobspine-bench-")))
        async with asyncio.TaskGroup() as group:
            scope = Scope(temp_directory, exit_stack, group)
            yield scope
            while scope.tasks:
                for task in scope.tasks:
                    task.cancel()
                await asyncio.wait(scope.tasks)


async def wait_until(predicate: Callable[[], object], description: str, timeout_s: float = 120) -> None:
    deadline = asyncio.get_running_loop().time() + timeout_s
    while not predicate():
        if asyncio.get_running_loop().time() > deadline:
            raise TimeoutError(f"timed out after {timeout_s:g} s waiting for {description}")
        await asyncio.sleep(0.01)


async def run_concurrently(count: int, concurrency: int, action: Callable[[int], Coroutine[Any, Any, object]]) -> None:
    """Calls `action` for each index in `range(count)`, with at most `concurrency` calls in flight."""
    indexes = iter(range(count))

    async def run_worker() -> None:
        for index in indexes:
            await action(index)

    async with asyncio.TaskGroup() as group:
        for _ in range(concurrency):
            group.create_task(run_worker())
