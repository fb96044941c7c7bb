"""Runs the `jobspine` CLI with an operator's environment."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from processes import Command, build_isolated_env, find_free_port, run_command, run_in_background


@dataclass
class Cli:
    binary: Path
    env: dict[str, str]
    working_directory: Path

    def __call__(self, *args: str | Path, stdin: str = "", expected_exit_code: int = 0) -> str:
        return run_command([self.binary, *args], self.env, self.working_directory, stdin, expected_exit_code)

    def with_variables(self, **variables: str) -> "Cli":
        return replace(self, env=self.env | variables)

    def run_json(self, *args: str | Path, stdin: str = "") -> Any:
        return json.loads(self(*args, "--json", stdin=stdin))

    def list_rows(self, *args: str) -> list[Any]:
        return list(self.run_json(*args)["data"])

    def succeeds(self, *args: str) -> bool:
        result = subprocess.run(
            [self.binary, *args], env=self.env, cwd=self.working_directory, capture_output=True, check=False
        )
        return result.returncode == 0


@contextmanager
def start_dev_services(binary: Path, temp_directory: Path, config: str) -> Iterator[Cli]:
    """Runs `jobspine dev --services-only`, so that only a function under test can execute a job."""
    (temp_directory / "jobspine.toml").write_text(config)
    command: Command = [binary, "dev", "--services-only", "--port", str(find_free_port())]
    env_file = temp_directory / ".jobspine/env"
    with run_in_background(command, build_isolated_env(temp_directory), temp_directory / "dev.log", env_file.exists):
        dev_variables = dict(line.split("=", 1) for line in env_file.read_text().splitlines())
        yield Cli(binary, build_isolated_env(temp_directory) | dev_variables, temp_directory)
