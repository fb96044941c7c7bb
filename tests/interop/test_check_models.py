"""The prices, warnings and errors that `jobspine check` prints for `[models]`."""

import json
import re

import pytest

LIST_REF = "genai-prices-0.2.1"
CONFIG = """
[models.fast]
provider = "openai"
model = "gpt-6-luna"
MODEL_KEYS

[models.backup]
provider = "anthropic"
model = "claude-haiku-5-5"

[models.own]
provider = "openai"
model = "unlisted"
price = { ref = "contract", input = "3", output = "15" }

[job_types.summary]
schemas.1 = { type = "object" }

[[job_types.summary.steps]]
name = "answer"
model = "fast"
prompt = "Summarize {{ input }}"
STEP_KEYS
"""
MAP_SCHEMA_KEY = 'output_schema = { type = "object", additionalProperties.type = "integer" }'


@pytest.fixture
def run_check(terminal):
    def run(*arguments, model_keys="", step_keys="", **options):
        config = CONFIG.replace("MODEL_KEYS", model_keys).replace("STEP_KEYS", step_keys)
        (terminal.directory / "jobspine.toml").write_text(config)
        return terminal.run_jobspine("check", *arguments, **options)

    return run


def list_warnings(stderr: str) -> list[str]:
    return re.findall(r"^warning: (.*)", stderr, re.MULTILINE)


def test_price_table_has_one_row_per_context_tier(run_check):
    _, _, table = run_check().stdout.partition("per million tokens:\n")
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "MODEL REF ABOVE_INPUT_TOKENS INPUT CACHE_READ CACHE_WRITE CACHE_WRITE_EXTENDED OUTPUT",
        f"backup {LIST_REF} 0 0.1 0.01 0.125 0.2 0.5",
        f"backup {LIST_REF} 100000 0.5 0.05 0.625 1 2.5",
        f"fast {LIST_REF} 0 0.1 0.01 0.125 - 0.5",
        f"fast {LIST_REF} 272000 0.2 0.02 0.25 - 0.75",
        "own contract 0 3 3 3 - 15",
    ]


def test_json_output_has_fallback_chain_with_prices_completed_from_list(run_check):
    model_keys = 'fallback_model = "backup"\nprice = { ref = "invoice", input = "0.10", output = "0.50" }'
    (job_type,) = json.loads(run_check("--json", model_keys=model_keys).stdout)["data"]
    prices = {name: model["price"] for name, model in job_type["models"].items()}
    assert {name: price["ref"] for name, price in prices.items()} == {"fast": "invoice", "backup": LIST_REF}
    assert (prices["fast"]["cache_read"], prices["fast"]["cache_write"]) == ("0.01", "0.125")
    assert [tier["above_input_tokens"] for tier in prices["fast"]["context_tiers"]] == [272000]


@pytest.mark.parametrize(
    ("model_keys", "step_keys", "expected_patterns"),
    [
        ("", "max_tokens = 1000", []),
        ("", "max_tokens = 999", ["`fast` reasons.*max_tokens=999"]),
        ('reasoning_effort = "none"', "max_tokens = 50", []),
        ('reasoning_effort = "none"', 'max_tokens = 50\nreasoning_effort = "low"', ["`fast` reasons"]),
        ('reasoning_effort = "none"\nfallback_model = "backup"', "max_tokens = 50", ["`backup` reasons"]),
        ("", MAP_SCHEMA_KEY, ["`fast`.*map.*sent in the prompt"]),
        ('structured_output_mode = "prompt"', MAP_SCHEMA_KEY, []),
    ],
)
def test_warning_names_step_and_reason(run_check, model_keys, step_keys, expected_patterns):
    warnings = list_warnings(run_check(model_keys=model_keys, step_keys=step_keys).stderr)
    assert len(warnings) == len(expected_patterns), warnings
    for warning, pattern in zip(warnings, expected_patterns, strict=True):
        assert re.match(rf"job_types\.summary\.steps.*{pattern}", warning)


@pytest.mark.parametrize(
    ("model_keys", "step_keys", "expected_text"),
    [
        ('price = { ref = "discount", input = "0.08", output = "0.4" }', "", "omits `cache_write`"),
        ('base_url = "https://eu.api.openai.com/v1"', "", "`price` is missing"),
        ("extra_body.n = 2", "", "extra_body.n"),
        ('fallback_model = "bakcup"', "", "`backup`"),
        ("", "temperature = 0.2", "rejects a temperature of 0.2"),
    ],
)
def test_invalid_model_setting_fails_with_line_number(run_check, model_keys, step_keys, expected_text):
    stderr = run_check(model_keys=model_keys, step_keys=step_keys, expected_exit_code=1).stderr
    assert re.search(rf"jobspine\.toml:\d+: .*{re.escape(expected_text)}", stderr, re.DOTALL)
