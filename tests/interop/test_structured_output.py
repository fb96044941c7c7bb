"""Each schema in output_schemas.py, sent to each provider API by a real job."""

import copy
import json
import re
from collections.abc import Iterator

import anthropic
import jsonschema_rs
import pytest
from harness import Terminal
from openai.lib._pydantic import _ensure_strict_json_schema
from output_schemas import CASES, CLAUDE, OPENAI, SchemaCase
from provider_apis import APIS, CHAT, OPENAI_APIS, Api, format_job_type, start_job_runner

CASES_BY_NAME = {case.name: case for case in CASES}
# Strict mode's documented subset, except for fine-tuned models. The SDK's conversion does not check keywords.
OPENAI_KEYWORDS = {
    *("$defs", "$ref", "anyOf", "type", "enum", "const", "title", "description"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
}
OPENAI_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
# OpenAI documents these as unsupported for fine-tuned models.
BASE_MODEL_KEYWORDS = {
    *("minLength", "maxLength", "pattern", "format", "minimum", "maximum", "multipleOf", "minItems", "maxItems")
}
REGEX_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def get_schema_mode(api: Api) -> str:
    return OPENAI if api in OPENAI_APIS else CLAUDE


def list_parameters(*, is_native: bool) -> list:
    return [
        pytest.param(api, case, id=f"{api.name}-{case.name}")
        for case in CASES
        for api in APIS
        if (get_schema_mode(api) in case.native_modes) == is_native
    ]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    directory = tmp_path_factory.mktemp("structured-output")
    tables = []
    for case in CASES:
        (directory / f"{case.name}.json").write_text(json.dumps(case.schema))
        tables += [format_job_type(api, case.name, step_keys=f'output_schema = "{case.name}.json"') for api in APIS]
    price_key = 'price = { ref = "test", input = "1", output = "2" }'
    fine_tuned = format_job_type(CHAT, "fine-tuned", price_key, 'output_schema = "pydantic-constraints.json"')
    tables.append(fine_tuned.replace(CHAT.model, "ft:gpt-4.1-mini:acme::1"))
    with start_job_runner(directory, "".join(tables)) as job_runner:
        yield job_runner


def walk_subschemas(schema: dict) -> Iterator[dict]:
    yield schema
    children = [*schema.get("$defs", {}).values(), *schema.get("properties", {}).values(), *schema.get("anyOf", [])]
    for child in [*children, schema["items"]] if "items" in schema else children:
        yield from walk_subschemas(child)


def assert_openai_rules(schema: dict) -> None:
    converted = copy.deepcopy(schema)
    assert _ensure_strict_json_schema(converted, path=(), root=converted) == schema
    assert schema["type"] == "object" and "anyOf" not in schema
    for subschema in walk_subschemas(schema):
        assert subschema.keys() <= OPENAI_KEYWORDS
        assert subschema.keys() & {"type", "anyOf", "$ref"}
        assert subschema.get("additionalProperties", False) is False
        assert "format" not in subschema or subschema["format"] in OPENAI_FORMATS
        assert not REGEX_LOOKAROUND.search(subschema.get("pattern", ""))


def assert_claude_rules(schema: dict) -> None:
    # The SDK's only change to a supported schema is to remove a redundant `type` beside `enum` or `const`.
    expected = copy.deepcopy(schema)
    for subschema in walk_subschemas(expected):
        if subschema.keys() & {"enum", "const"}:
            subschema.pop("type", None)
    assert anthropic.transform_schema(schema) == expected


def corrupt_each_scalar(value) -> Iterator:
    """Yields a copy of `value` for each of its scalars, with that scalar replaced by an object."""
    if not isinstance(value, dict | list):
        yield {"unexpected": True}
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for corrupted_member in corrupt_each_scalar(value[key]):
            corrupted = copy.copy(value)
            corrupted[key] = corrupted_member
            yield corrupted


def assert_expected_result(case: SchemaCase, result) -> None:
    assert result == case.result
    jsonschema_rs.validate(case.schema, result)
    if not isinstance(case.source, dict):
        case.source.model_validate_json(json.dumps(result), strict=True)


@pytest.mark.parametrize(("api", "case"), list_parameters(is_native=True))
def test_native_schema_follows_provider_rules_and_needs_one_call(runner, api, case):
    is_openai = get_schema_mode(api) == OPENAI
    response = case.strict_response if is_openai and case.strict_response else case.result
    job = runner.run_job(api, case.name, json.dumps(response))
    (body,) = job.bodies
    schema = api.get_native_schema(body)
    assert schema, api.list_messages(body)
    (assert_openai_rules if is_openai else assert_claude_rules)(schema)

    validator = jsonschema_rs.validator_for(schema)
    validator.validate(response)
    assert [value for value in corrupt_each_scalar(response) if validator.is_valid(value)] == []
    assert_expected_result(case, job.result)


@pytest.mark.parametrize(("api", "case"), list_parameters(is_native=False))
def test_inexpressible_schema_is_sent_in_system_prompt(runner, api, case):
    job = runner.run_job(api, case.name, json.dumps(case.result))
    (body,) = job.bodies
    assert api.get_native_schema(body) is None
    (role, system), _ = api.list_messages(body)
    assert role == "system"
    assert json.JSONDecoder().raw_decode(system, system.index("{"))[0] == case.schema
    assert_expected_result(case, job.result)


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
def test_descriptions_and_unsupported_constraints_reach_the_model(runner, api):
    for name, expected_texts in [
        ("pydantic-ref-with-description", ["Where it starts", "How urgent it is"]),
        ("pydantic-constraints", ["maxLength", "uniqueItems", "multipleOf", "[A-Z]{3}", "uri"]),
    ]:
        (body,) = runner.run_job(api, name, json.dumps(CASES_BY_NAME[name].result)).bodies
        schema_text = json.dumps(api.get_native_schema(body))
        assert [text for text in expected_texts if text not in schema_text] == []


def test_fine_tuned_model_gets_no_constraint_keywords(runner):
    (body,) = runner.run_job(CHAT, "fine-tuned", json.dumps(CASES_BY_NAME["pydantic-constraints"].result)).bodies
    schema = CHAT.get_native_schema(body)
    assert_openai_rules(schema)
    assert {keyword for subschema in walk_subschemas(schema) for keyword in subschema} & BASE_MODEL_KEYWORDS == set()


def test_check_warns_about_exactly_the_schemas_sent_in_prompt(runner):
    stderr = Terminal(runner.tenant.stack.directory).run_jobspine("check").stderr
    job_types = re.findall(r"^warning: job_types\.([\w-]+)\..* sent in the prompt", stderr, re.MULTILINE)
    assert sorted(job_types) == sorted(parameter.id for parameter in list_parameters(is_native=False))


@pytest.mark.parametrize("assert_rules", [assert_openai_rules, assert_claude_rules])
@pytest.mark.parametrize("name", ["pydantic-ref-with-description", "pydantic-constraints", "zod-object"])
def test_rules_reject_unadapted_schema(assert_rules, name):
    """The negative control."""
    with pytest.raises(AssertionError):
        assert_rules(CASES_BY_NAME[name].schema)
