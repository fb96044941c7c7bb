"""The settings and results of one benchmark run."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from .report import Result


@dataclass
class BenchmarkRun:
    binary_directory: Path
    function_directory: Path | None
    baseline_directory: Path | None
    is_quick: bool
    results: list[Result] = field(default_factory=list)
    appendices: list[str] = field(default_factory=list)

    def select_size(self, full: int, quick: int) -> int:
        return quick if self.is_quick else full

    def get_function_path(self, name: str) -> Path:
        if self.function_directory:
            return self.function_directory / f"{name.title()}Function" / "bootstrap"
        return self.binary_directory / f"jobspine-{name}"

    def report(self, result: Result) -> None:
        self.results.append(result)
        print(result.format_row(), file=sys.stderr, flush=True)

    def add_appendix(self, markdown: str) -> None:
        self.appendices.append(markdown)
        print(markdown, file=sys.stderr, flush=True)


Measure = Callable[[BenchmarkRun], Awaitable[None]]
