"""Runs the selected measures and prints the result table."""

import argparse
import asyncio
import json
import os
import platform
import resource
import signal
import sys
import textwrap
import time
import traceback
from pathlib import Path

import uvloop

from . import report
from .measures import CASE_GROUPS, DEFAULT_MEASURES, MEASURES, select_measures
from .run import BenchmarkRun, Measure
from .template import ROOT


def _resolve_path(text: str) -> Path:
    return Path(text).resolve()


def _parse_arguments() -> argparse.Namespace:
    measure_lines = [
        f"  {name:15}{' ' if name in DEFAULT_MEASURES else '*'} {measure.__doc__}" for name, measure in MEASURES.items()
    ]
    for name, (summary, cases) in CASE_GROUPS.items():
        measure_lines.append(f"  {name:15}* {summary}")
        case_lines = textwrap.wrap(f"cases: {', '.join(cases)}", 100, break_on_hyphens=False)
        measure_lines += [" " * 19 + line for line in case_lines]
    epilog = "\n".join(["measures (* only when named; MEASURE:CASE selects one case):", *measure_lines])
    parser = argparse.ArgumentParser("bench/run", epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("measures", nargs="*", metavar="MEASURE")
    add_argument(
        "--bin", type=_resolve_path, metavar="DIR", default=ROOT / "target/release", help="default: target/release"
    )
    add_argument(
        "--functions", type=_resolve_path, metavar="DIR", help="the `sam build` output directory with the six functions"
    )
    add_argument(
        "--baselines",
        "--yardsticks",
        type=_resolve_path,
        metavar="DIR",
        help="the directory with baseline_gate.py, peer_jobs.py and peer_export.py",
    )
    add_argument(
        "--json",
        type=_resolve_path,
        metavar="FILE",
        default=ROOT / "target/bench.json",
        help="default: target/bench.json",
    )
    add_argument("--quick", action="store_true", help="use minimal sizes, as a smoke test of the measures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.measures if not select_measures(name)]:
        parser.error(f"unknown measure or case {unknown[0]}; --help lists them")
    return arguments


def _get_root_cause(error: BaseException) -> BaseException:
    return _get_root_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _run_measures(run: BenchmarkRun, measures: dict[str, Measure], json_path: Path) -> None:
    current_task = asyncio.current_task()
    assert current_task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, current_task.cancel)
    machine = f"{platform.system()} {platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    seconds = {}
    for name, measure in measures.items():
        print(f"-- {name}", file=sys.stderr, flush=True)
        start_time = time.perf_counter()
        try:
            # A separate task, so that a cancellation inside one measure does not propagate to the next.
            timeout_s = 300 if name in DEFAULT_MEASURES or ":" in name else 1800
            await asyncio.wait_for(asyncio.ensure_future(measure(run)), timeout_s)
        except Exception as error:  # noqa: BLE001 - a failed measure must not abort the remaining ones.
            traceback.print_exception(cause := _get_root_cause(error))
            run.report(report.Result(name, status="failed", note=repr(cause)[:300]))
        seconds[name] = round(time.perf_counter() - start_time, 1)
        results = [result.to_json() for result in run.results]
        document = {"machine": machine, "quick": run.is_quick, "seconds": seconds, "results": results}
        json_path.parent.mkdir(parents=True, exist_ok=True)
        json_path.write_text(json.dumps(document | {"appendices": run.appendices}, indent=1) + "\n")
    disclaimer = (
        "Quick run: the results are not representative."
        if run.is_quick
        else "Times and rates are medians, unless a note says otherwise."
    )
    print("\n\n".join([f"{machine}. {disclaimer}", report.format_table(run.results), *run.appendices]))
    print(f"seconds: {seconds}\nJSON: {json_path}", file=sys.stderr)


def main() -> int:
    arguments = _parse_arguments()
    _, hard_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_file_limit, 16_384), hard_file_limit))
    run = BenchmarkRun(arguments.bin, arguments.functions, arguments.baselines, arguments.quick)
    names = arguments.measures or list(DEFAULT_MEASURES)
    measures = {key: measure for name in names for key, measure in select_measures(name).items()}
    uvloop.run(_run_measures(run, measures, arguments.json))
    # A missed target does not affect the exit code; only a measure that raised an exception does.
    return int(any(result.status == "failed" for result in run.results))


sys.exit(main())
