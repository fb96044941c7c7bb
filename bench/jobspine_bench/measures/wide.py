"""Latency of routes, commands and step kinds at a base size and at ten times that size."""

import json
import random
from functools import partial

from .. import config, routes
from ..api import build_submission
from ..mocks import MockModel, MockReceiver, echo_request
from ..report import check_growth
from ..run import BenchmarkRun
from ..scope import open_scope, run_concurrently
from ..stack import Stack, start_stack

Cases = dict[str, routes.Action]
WORDS = ("order", "naïve", "東京", 'say "yes"', "a\\b", "line\n", "1,234.50", "<b>")


def _generate_text(size: int) -> str:
    """Returns text that needs JSON escaping, unlike the reference job's input."""
    return " ".join(random.Random(size).choices(WORDS, k=size // 8))


def _build_steps_by_kind(service_url: str) -> dict[str, config.Step]:
    return {
        "value": {"value": "input.text"},
        "model": config.build_model_step("input.text"),
        "http": {"http": service_url, "body": "input.text"},
        "sleep": {"sleep": "0s"},
        "skipped": {"value": "input.text", "when": "false"},
    }


def _format_job_types(kinds: dict[str, config.Step], step_count: int) -> str:
    job_types = [config.format_job_type(f"{kind}_once", [step]) for kind, step in kinds.items()]
    job_types += [config.format_job_type(f"{kind}_many", [step] * step_count) for kind, step in kinds.items()]
    return "".join(job_types) + config.format_job_type("each", [{"for_each": "input.items", "value": "item"}])


async def _run_job(stack: Stack, body: bytes) -> str:
    job_id = await stack.tenant.submit(body)
    await stack.wait_until_drained(poll_interval_s=0.005)
    await stack.tenant.wait_for_completion(job_id)
    return job_id


def _build_job_cases(stack: Stack, kinds: list[str], text: str, item_count: int) -> Cases:
    bodies = {f"payload: one {kind} step": build_submission(f"{kind}_once", {"text": text}) for kind in kinds[:3]}
    bodies |= {f"steps: {kind}": build_submission(f"{kind}_many") for kind in kinds}
    bodies["items: for_each"] = build_submission("each", {"items": list(range(item_count))})
    return {name: partial(_run_job, stack, body) for name, body in bodies.items()}


async def _build_command_cases(stack: Stack, job_id: str, text: str, line_count: int) -> Cases:
    temp_directory = stack.scope.temp_directory
    (temp_directory / "input.json").write_text(json.dumps({"text": text}))
    (temp_directory / "inputs.jsonl").write_text("".join(f'{{"text": "{index}"}}\n' for index in range(line_count)))
    (temp_directory / "envelope.json").write_text(
        json.dumps((await stack.tenant.wait_for_completion(job_id))["envelope"])
    )
    (temp_directory / "jwks.json").write_text(json.dumps(await stack.tenant.call("GET", "/.well-known/jwks.json")))
    commands = (
        *("check", "apply", "doctor", "run value_once input.json", "verify envelope.json --jwks jwks.json"),
        *("jobs list", "jobs show JOB", "jobs wait JOB", "ledger show JOB", "ledger verify JOB", "usage", "rejects"),
        *("tenants list", "keys list", "endpoints list", "exports list", "secrets signing-keys"),
        "jobs submit value_once inputs.jsonl",
    )
    program = str(stack.run.binary_directory / "jobspine")
    return {
        f"jobspine {command}": partial(
            stack.scope.run, [program, *command.replace("JOB", job_id).split()], stack.variables
        )
        for command in commands
    }


def _build_write_cases(stack: Stack, endpoint_id: str, job_id: str, text: str) -> Cases:
    endpoint, body = f"/v1/endpoints/{endpoint_id}", build_submission("value_once", {"text": text})
    writes = (
        ("POST", "/v1/jobs", body),
        ("POST", "/admin/v1/tenants/demo/jobs", body),
        ("POST", "/v1/exports", {"source": "jobs", "format": "ndjson"}),
        ("PATCH", endpoint, {"topics": ["order.paid"]}),
        ("POST", f"{endpoint}/enable", None),
        ("POST", f"{endpoint}/rotate-secret", None),
        ("POST", f"{endpoint}/test", None),
        ("POST", f"{endpoint}/replay", {"since": "2020-01-01T00:00:00Z"}),
        ("POST", "/v1/webhook-secret/rotate", None),
        ("PUT", "/admin/v1/tenants/tenant0", {"rate_per_s": 50}),
        ("POST", "/admin/v1/keys", {"tenant": "tenant0"}),
        ("POST", "/admin/v1/jobs/stop", {"tenant": "demo", "dry_run": True}),
        ("POST", "/admin/v1/jobs/rerun", {"job_ids": [job_id]}),
        ("POST", "/admin/v1/events", {"tenant": "demo", "topic": "order.paid", "payload": {}}),
    )
    return {
        f"{method} {path.replace(endpoint_id, '{endpoint_id}')}": partial(
            (stack.admin if path.startswith("/admin") else stack.tenant).request, method, path, content
        )
        for method, path, content in writes
    }


async def _measure_at_scale(run: BenchmarkRun, scale: int) -> dict[str, float]:
    entity_count, step_count, text = (
        scale * run.select_size(30, 2),
        scale * run.select_size(10, 1),
        _generate_text(scale * run.select_size(50_000, 1000)),
    )
    async with open_scope() as scope:
        kinds, receiver_url = _build_steps_by_kind(await scope.serve(echo_request)), await scope.serve(MockReceiver())
        stack = await start_stack(
            run, scope, config.format_model(await scope.serve(MockModel())) + _format_job_types(kinds, step_count)
        )
        await run_concurrently(entity_count, 4, lambda index: stack.add_tenant(f"tenant{index}"))
        await run_concurrently(entity_count * 3, 4, lambda _: stack.tenant.submit(build_submission("value_once")))
        for index in range(entity_count):
            endpoint = {"url": f"{receiver_url}/{index}", "topics": ["order.paid"]}
            endpoint_id = (await stack.tenant.call("POST", "/v1/endpoints", endpoint))["endpoint_id"]
        large_id = await _run_job(stack, build_submission("model_once", {"text": text}))
        long_id = await _run_job(stack, build_submission("model_many"))
        export_id = (await stack.tenant.call("POST", "/v1/exports", {"source": "jobs", "format": "csv"}))["job_id"]
        await stack.wait_until_drained()

        cases = _build_job_cases(stack, list(kinds), text, step_count * 10)
        paths = await routes.discover_get_routes(stack, large_id, endpoint_id, export_id)
        paths |= {
            f"/admin/v1/jobs/{{of many steps}}{suffix}": f"/admin/v1/jobs/{long_id}{suffix}"
            for suffix in ("", "/ledger")
        }
        for name, path in paths.items():
            cases[f"GET {name}"] = partial(
                (stack.admin if path.startswith("/admin") else stack.tenant).request, "GET", path
            )
        cases |= await _build_command_cases(stack, large_id, text, entity_count)
        cases |= _build_write_cases(stack, endpoint_id, large_id, text)
        latencies_ms = {}
        for name, case in cases.items():
            latencies_ms[name] = await routes.measure_median_ms(
                case, run.select_size(5, 1), partial(stack.wait_until_drained, poll_interval_s=0.02)
            )
        return latencies_ms


async def measure_scaling(run: BenchmarkRun) -> None:
    """Routes, commands and step kinds at ten times the payload, steps, jobs, tenants and endpoints"""
    base, scaled = await _measure_at_scale(run, 1), await _measure_at_scale(run, 10)
    for name, latency_ms in base.items():
        run.report(check_growth(f"Tenfold: {name}", latency_ms, scaled[name], "ms"))
