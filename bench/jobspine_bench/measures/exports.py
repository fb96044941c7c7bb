"""Export throughput from a table to S3, export memory, and encoder throughput."""

import json
import time
from statistics import median

from .. import aws, peers
from ..container import Container, start_function
from ..proxy import Proxy
from ..report import check_at_most, check_growth, compare_to_baseline
from ..run import BenchmarkRun
from ..scope import Scope, open_scope
from ..stack import Stack, start_stack

PAGE_ROWS = 1000
NOTES = (None, 'a "quoted" word, and a comma', "=SUM(A1)", "an ordinary note")


def _create_row(index: int) -> dict[str, object]:
    """Ten columns of about 150 bytes, like the reference rows."""
    return {
        "id": index,
        "org": "demo",
        "name": f"{'Åsa 東京' if index % 10 == 0 else 'Customer'} {index}",
        "email": f"person{index}@example.test",
        "qty": index % 40,
        "price": index * 13 % 50_000 / 100,
        "active": index % 3 > 0,
        "note": NOTES[index % len(NOTES)],
        "placed_at": time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(1_750_000_000 + index)),
        "delta": -(index % 900),
    }


COLUMNS = list(_create_row(0))


def _create_item(index: int) -> aws.Item:
    def to_attribute(value: object) -> dict[str, object]:
        return {"BOOL": value} if isinstance(value, bool) else {"S" if isinstance(value, str) else "N": str(value)}

    return {name: to_attribute(value) for name, value in _create_row(index).items() if value is not None}


async def _start_stack_with_table(run: BenchmarkRun, scope: Scope) -> Stack:
    toml = f'[export_sources.orders]\ntable = "orders"\ntenant_key = "org"\ncolumns = {json.dumps(COLUMNS)}\n'
    stack = await start_stack(run, scope, toml, services_only=True)
    await aws.create_tenant_table(stack.dynamodb, "orders")
    return stack


async def _run_export(stack: Stack, container: Container, row_count: int) -> tuple[float, float]:
    """Returns the seconds from the request to the manifest, and the container's peak memory so far."""
    start_time = time.perf_counter()
    accepted = await stack.tenant.call("POST", "/v1/exports", {"source": "orders", "format": "csv", "batch": PAGE_ROWS})
    # A long poll backs off, which would add a significant error to the measured duration.
    await stack.wait_until_drained(poll_interval_s=0.02)
    manifest = (await stack.tenant.wait_for_completion(accepted["job_id"]))["result"]
    measurements = time.perf_counter() - start_time, container.get_peak_memory_mb()
    if manifest["rows"] != row_count:
        raise RuntimeError(f"expected {row_count} exported rows, got {manifest['rows']}")
    return measurements


async def measure_export(run: BenchmarkRun) -> None:
    """100,000 rows from a table to S3 with 10 ms added, against a boto3 loop; and peak memory"""
    row_count = run.select_size(100_000, 2000)
    async with open_scope() as scope:
        stack = await _start_stack_with_table(run, scope)
        await aws.fill_table(stack.dynamodb, "orders", row_count, _create_item)
        proxy_variables = await Proxy(lambda _: 0.01).start_listeners(stack)
        baseline_command = [
            str(peers.ensure_python()),
            str(peers.SCRIPTS / "boto3_export.py"),
            "orders",
            "demo",
            str(PAGE_ROWS),
            *COLUMNS,
        ]
        container = await start_function(stack, "export", proxy_variables)
        jobspine_results, baseline_results = [], []
        for _ in range(run.select_size(3, 1)):
            jobspine_results.append(await _run_export(stack, container, row_count))
            measurements = json.loads(await scope.run(baseline_command, stack.variables | proxy_variables))
            baseline_results.append(measurements["rows"] / measurements["seconds"])
    seconds, peak_mb = median(sample[0] for sample in jobspine_results), jobspine_results[-1][1]
    note = f"{row_count:,} rows as CSV; against a boto3 loop"
    run.report(
        compare_to_baseline(
            "Export, table to S3, 10 ms added", row_count / seconds, "rows/s", median(baseline_results), 4, note
        )
    )
    run.report(check_at_most(f"Export of {row_count:,} rows: peak memory", peak_mb, "MB", 64))


async def measure_million_row_export(run: BenchmarkRun) -> None:
    """Peak memory of an export of a million rows, against 100,000"""
    row_count = run.select_size(1_000_000, 5000)
    base_row_count = row_count // 10
    async with open_scope() as scope:
        stack = await _start_stack_with_table(run, scope)
        await aws.fill_table(stack.dynamodb, "orders", base_row_count, _create_item)
        container = await start_function(stack, "export")
        base = await _run_export(stack, container, base_row_count)
        await aws.fill_table(
            stack.dynamodb, "orders", row_count - base_row_count, lambda index: _create_item(base_row_count + index)
        )
        scaled = await _run_export(stack, container, row_count)
    run.report(check_at_most(f"Export of {row_count:,} rows: peak memory", scaled[1], "MB", 64))
    run.report(check_growth(f"Export of {row_count:,} rows: growth in memory", base[1], scaled[1], "MB", 1.1))
    run.report(check_growth(f"Export of {row_count:,} rows: time", base[0], scaled[0], "s"))


async def measure_encoder(run: BenchmarkRun) -> None:
    """The CSV and NDJSON encoders, against one thread of DuckDB"""
    row_count, program = run.select_size(1_000_000, 10_000), run.binary_directory / "examples/encode_speed"
    if not program.exists():
        raise FileNotFoundError(f"{program}: build it with `cargo build --release --example encode_speed`")
    async with open_scope() as scope:
        path, baseline_results = scope.temp_directory / "rows.ndjson", {}
        if run.baseline_directory:
            script = [peers.ensure_python(), run.baseline_directory / "peer_export.py"]
            baseline_results = json.loads(
                await scope.run([*script, f"--rows={row_count}", f"--keep={scope.temp_directory}"])
            )
        else:
            with path.open("w") as file:
                file.writelines(json.dumps(_create_row(index), ensure_ascii=False) + "\n" for index in range(row_count))
        jobspine_results = json.loads(await scope.run([program, path]))
    for name in ("csv", "ndjson"):
        key = f"{name}_rows_per_s"
        run.report(
            compare_to_baseline(
                f"Export encoder, {name.upper()}",
                jobspine_results[key],
                "rows/s",
                baseline_results.get(key),
                1,
                "against DuckDB",
            )
        )
