"""Peak memory of the real functions at their limits, and the size of their packages."""

import io
import time
import zipfile
from statistics import median

from .. import config, template
from ..api import Api, build_submission
from ..container import start_function
from ..mocks import MockModel
from ..proxy import Proxy
from ..report import check_at_least, check_at_most, check_growth
from ..run import BenchmarkRun
from ..scope import open_scope, run_concurrently, wait_until
from ..stack import start_stack

BODY_BYTES = 4 * 1024 * 1024


async def measure_largest_job(run: BenchmarkRun) -> None:
    """Peak memory for a 4 MiB job"""
    async with open_scope() as scope:
        stack = await start_stack(run, scope, config.format_value_job_type("reference"), services_only=True)
        available_bytes = BODY_BYTES - len(build_submission("reference", {"text": ""}))
        # Many small values use far more memory than one long string.
        inputs = {
            "one text": {"text": "x" * available_bytes},
            "messages": {
                "text": "x",
                "items": [{"role": "user", "content": "A short remark."}] * (available_bytes // 48 - 8),
            },
            "small numbers": {"text": "x", "items": [7] * (available_bytes // 3 - 8)},
        }
        worker, admin = await start_function(stack, "worker"), await start_function(stack, "admin")
        for shape, job_input in inputs.items():
            gate = await start_function(stack, "gate")
            api = Api(gate.send, stack.tenant.key)
            job_id = await api.submit(build_submission("reference", job_input))
            await api.wait_for_completion(job_id)
            await Api(admin.send, stack.admin.key).call("GET", f"/admin/v1/jobs/{job_id}")
            run.report(check_at_most(f"Gate: a 4 MiB job of {shape}", gate.get_peak_memory_mb(), "MB", 64))
        run.report(
            check_at_most(
                "Worker: those 4 MiB jobs", worker.get_peak_memory_mb(), "MB", template.get_memory_mb("worker")
            )
        )
        run.report(
            check_at_most(
                "Admin: job details of those jobs", admin.get_peak_memory_mb(), "MB", template.get_memory_mb("admin")
            )
        )


async def measure_waiting_jobs(run: BenchmarkRun) -> None:
    """500 jobs waiting on a model in one worker"""
    count, model = run.select_size(500, 20), MockModel()
    model.responses_enabled.clear()
    async with open_scope() as scope:
        toml = config.format_model(await scope.serve(model)) + config.format_model_job_type("reference")
        stack = await start_stack(run, scope, toml, services_only=True)
        await run_concurrently(count, 8, lambda _: stack.tenant.submit(build_submission("reference")))
        worker = await start_function(stack, "worker", {"JOBSPINE_JOBS_PER_WORKER": str(count)})
        try:
            await wait_until(lambda: model.in_flight_count >= count, "every job to reach the model", 45)
        finally:
            open_files_note = f"{worker.count_open_files()} open files, of Lambda's 1,024"
            run.report(
                check_at_least(
                    "Jobs waiting on a model in one worker", model.in_flight_count, "jobs", count, open_files_note
                )
            )
        model.responses_enabled.set()
        await stack.wait_until_drained()
        note = "until completion, with all model responses arriving at once; the model uses plain HTTP"
        run.report(
            check_at_most(f"Worker: peak memory with {count} jobs", worker.get_peak_memory_mb(), "MB", 256, note)
        )


async def _measure_for_each(run: BenchmarkRun, count: int) -> tuple[float, float, float]:
    async with open_scope() as scope:
        step: config.Step = {"for_each": "input.items", **config.build_model_step("item")}
        toml = config.format_model(await scope.serve(MockModel())) + config.format_job_type("each", [step])
        stack, proxy = await start_stack(run, scope, toml, services_only=True), Proxy()
        worker = await start_function(stack, "worker", await proxy.start_listeners(stack))
        items = [f"Section {index}. " + "Some words. " * 16 for index in range(count)]
        samples = []
        for _ in range(run.select_size(3, 1)):
            start_time = time.perf_counter()
            job_id = await stack.tenant.submit(build_submission("each", {"items": items}))
            await stack.wait_until_drained(poll_interval_s=0.01)
            samples.append((time.perf_counter() - start_time, len(proxy.take_calls())))
            if (await stack.tenant.wait_for_completion(job_id))["result"] != items:
                raise RuntimeError("the job's result differs from its input items")
        return (
            median(sample[0] for sample in samples),
            median(sample[1] for sample in samples),
            worker.get_peak_memory_mb(),
        )


async def measure_item_scaling(run: BenchmarkRun) -> None:
    """A job of 100 items and one of 1,000: time, AWS requests and memory"""
    count = run.select_size(1000, 50)
    base, scaled = await _measure_for_each(run, count // 10), await _measure_for_each(run, count)
    run.report(check_growth(f"A job of {count:,} items: time", base[0], scaled[0], "s"))
    run.report(check_growth(f"A job of {count:,} items: AWS requests", base[1], scaled[1], ""))
    note = f"{base[2]:.0f} MB for {count // 10}"
    run.report(check_at_most(f"A job of {count:,} items: the worker's peak memory", scaled[2], "MB", 128, note))


async def measure_zip_sizes(run: BenchmarkRun) -> None:
    """The size of each function's zip"""
    for name in template.FUNCTIONS:
        package = io.BytesIO()
        with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED, compresslevel=run.select_size(6, 1)) as archive:
            archive.write(run.get_function_path(name), "bootstrap")
        run.report(check_at_most(f"Zip: {name}", package.tell() / 1e6, "MB", 10))
