"""Runs jobs against llama.cpp's server, and compares each test's cost rows with the server's own counters."""

import contextlib
import json
import shutil
from decimal import Decimal

import pytest
import tomlkit
from harness import BINARY, ROOT, find_free_port
from llama_server import MODEL_NAME, Usage

# USD per million tokens. The rates differ, so a token in the wrong bucket changes the cost.
PRICE = {"input": "0.37", "cache_read": "0.11", "output": "1.93"}
QUESTION = "What is the capital of France?"

each_api_type = pytest.mark.parametrize("api_type", ["chat", "responses"])


def replace_model_entry(terminal, server, **model_keys):
    path = terminal.directory / "jobspine.toml"
    config = tomlkit.parse(path.read_text())
    [entry_name] = config["models"]
    config["models"][entry_name] = {
        "provider": "openai",
        "model": MODEL_NAME,
        "base_url": f"{server.url}/v1",
        **model_keys,
        "price": {"ref": "test", **PRICE},
    }
    path.write_text(tomlkit.dumps(config))


def write_single_step_config(terminal, **step_keys):
    step = {"name": "answer", "model": "llama", "max_tokens": 200, **step_keys}
    job_type = {"schemas": {"1": {"type": "object"}}, "steps": [step]}
    config = {"models": {"llama": {}}, "job_types": {"generation": job_type}}
    (terminal.directory / "jobspine.toml").write_text(tomlkit.dumps(config))
    (terminal.directory / "input.json").write_text("{}")


def copy_example(terminal, name):
    shutil.copytree(ROOT / "examples" / name, terminal.directory, dirs_exist_ok=True)


def run_job(terminal, *arguments):
    """Runs a job that must complete with a valid envelope, and returns its standard output."""
    process = terminal.run_jobspine("run", *arguments)
    assert "envelope verified" in process.stderr
    return process.stdout.strip()


def read_verified_cost_rows(terminal):
    rows = []
    for job in terminal.run_json("jobs", "list")["data"]:
        terminal.run_jobspine("ledger", "verify", job["job_id"])
        rows += terminal.run_json("ledger", "show", job["job_id"])["data"]
    return rows


def sum_usage(rows):
    cached_tokens = sum(row["cache_read_tokens"] for row in rows)
    return Usage(
        call_count=len(rows),
        prompt_tokens=sum(row["input_tokens"] for row in rows) + cached_tokens,
        cached_tokens=cached_tokens,
        output_tokens=sum(row["output_tokens"] for row in rows),
    )


def compute_cost_usd(usage):
    token_counts = {
        "input": usage.prompt_tokens - usage.cached_tokens,
        "cache_read": usage.cached_tokens,
        "output": usage.output_tokens,
    }
    return sum(Decimal(PRICE[bucket]) * count for bucket, count in token_counts.items()) / 1_000_000


@pytest.fixture
def run_stack(terminal, server, record_property):
    """Returns a context manager that runs `jobspine dev`, and on exit compares its ledger with the server's usage."""

    @contextlib.contextmanager
    def run(**model_keys):
        replace_model_entry(terminal, server, **model_keys)
        with terminal.start(BINARY, "dev", "--port", str(find_free_port())) as dev:
            dev.wait_for_output("is ready at")
            env_lines = (terminal.directory / ".jobspine/env").read_text().splitlines()
            variables = dict(line.split("=", 1) for line in env_lines)
            terminal.env |= {name: variables[name] for name in ("JOBSPINE_URL", "JOBSPINE_KEY", "JOBSPINE_ADMIN_KEY")}
            yield
            rows = read_verified_cost_rows(terminal)
        expected_usage = server.read_usage()
        assert {(row["outcome"], row["cache_write_tokens"]) for row in rows} == {("ok", 0)}
        assert sum_usage(rows) == expected_usage
        cost_usd = sum(Decimal(row["cost_usd"]) for row in rows)
        assert cost_usd == compute_cost_usd(expected_usage) > 0
        record_property("totals", f"{expected_usage}, ${cost_usd}")

    return run


@each_api_type
def test_starter_with_cold_and_warm_cache(terminal, server, run_stack, api_type):
    terminal.run_jobspine("init")
    with run_stack(api_type=api_type):
        for _ in range(2):
            assert "Paris" in run_job(terminal, "generation", "--set", f"prompt={QUESTION}")
        assert server.read_usage().cached_tokens > 0


@each_api_type
def test_summary_example(terminal, run_stack, api_type):
    copy_example(terminal, "summary")
    with run_stack(api_type=api_type):
        result = json.loads(run_job(terminal, "summary", "input.json"))
        assert len(result["sections"]) == 5
        assert all(result["sections"]) and result["summary"]


def test_extraction_example(terminal, run_stack):
    """Chat only: llama.cpp's /responses route ignores `text.format`, and this model needs constrained sampling."""
    copy_example(terminal, "extraction")
    with terminal.start("python", "service.py") as service, run_stack():
        service.wait_for_output("Listening on")
        result = json.loads(run_job(terminal, "order", "input.json"))
        assert result["order"]["quantity"] == 12
        assert result["quote"] == {"available": True, "total_usd": "594.00"}


@each_api_type
def test_server_accepts_repair_requests(terminal, server, run_stack, api_type):
    # No value satisfies both bounds, so every response is rejected and sent back to the model.
    schema = {"type": "integer", "minimum": 2, "maximum": 1}
    write_single_step_config(terminal, prompt=QUESTION, output_schema=schema)
    with run_stack(api_type=api_type, structured_output_mode="prompt"):
        process = terminal.run_jobspine("run", "generation", "input.json", expected_exit_code=1)
        assert "JOB_STEP_RETRY_EXHAUSTED" in process.stderr
        assert server.read_usage().call_count == 4


def test_root_list_schema(terminal, run_stack):
    schema = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 1, "maxItems": 3}
    write_single_step_config(terminal, prompt="List the primary colors as JSON.", output_schema=schema)
    with run_stack():
        result = json.loads(run_job(terminal, "generation", "input.json"))
        assert isinstance(result, list)
        assert result and set(result) <= {"red", "green", "blue"}


@pytest.mark.parametrize(("age", "expected_fields"), [("30", {"age": 30}), ("null", {})])
def test_optional_field_schema(terminal, run_stack, age, expected_fields):
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["name"]}
    prompt = f'Repeat this JSON exactly: {{"name": "Maria", "age": {age}}}'
    write_single_step_config(terminal, prompt=prompt, output_schema=schema)
    with run_stack():
        assert json.loads(run_job(terminal, "generation", "input.json")) == {"name": "Maria", **expected_fields}


@each_api_type
def test_truncated_response_fails_and_is_billed(terminal, run_stack, api_type):
    """llama.cpp's /responses route reports `completed` even then, with output_tokens equal to max_output_tokens."""
    write_single_step_config(terminal, prompt=QUESTION, max_tokens=3)
    with run_stack(api_type=api_type):
        process = terminal.run_jobspine("run", "generation", "input.json", expected_exit_code=1)
        assert "max_tokens" in process.stderr
