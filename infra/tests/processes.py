"""Subprocess and polling helpers."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".ci/tools"
REGION = "us-east-1"

T = TypeVar("T")
Command = Sequence[str | Path]


def build_isolated_env(temp_directory: Path, endpoint: str = "http://127.0.0.1:9") -> dict[str, str]:
    """Returns an environment without real AWS credentials, real AWS endpoints or the user's saved login."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "JOBSPINE_"))}
    return inherited | {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "SAM_CLI_TELEMETRY": "0",
        "XDG_CONFIG_HOME": str(temp_directory / "config"),
        "PATH": f"{TOOLS / 'sam/bin'}:{os.environ['PATH']}",
    }


def run_command(
    command: Command,
    env: Mapping[str, str],
    cwd: Path,
    stdin: str = "",
    expected_exit_code: int = 0,
    timeout: int = 300,
) -> str:
    result = subprocess.run(
        command, env=env, cwd=cwd, input=stdin, capture_output=True, text=True, timeout=timeout, check=False
    )
    assert result.returncode == expected_exit_code, (
        f"{command} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
    )
    return result.stdout


@contextmanager
def run_in_background(
    command: Command, env: Mapping[str, str], log: Path, is_ready: Callable[[], bool]
) -> Iterator[None]:
    """Runs `command` in the directory of `log` and waits for `is_ready`. Kills its process group on exit."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=env, cwd=log.parent, stdout=output, stderr=output, start_new_session=True
        )
    try:
        wait_until(lambda: process.poll() is not None or is_ready(), f"{command[0]} to start; see {log}")
        assert process.poll() is None, log.read_text()
        yield
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_until(predicate: Callable[[], T | None], description: str, timeout_s: float = 120) -> T:
    deadline = time.monotonic() + timeout_s
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s waiting for {description}"
        time.sleep(0.5)
    return value


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
