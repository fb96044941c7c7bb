"""The requests that real jobs send. `run_job` validates each one against the provider's official SDK."""

import copy
import json
from urllib.parse import unquote

import pytest
from provider_apis import (
    ANTHROPIC,
    APIS,
    BEDROCK,
    CHAT,
    OPENAI_APIS,
    RESPONSES,
    SECRETS,
    format_job_type,
    start_job_runner,
)

USER_MESSAGE = ("user", "Describe the order.")
SYSTEM_KEY = 'system = "Be brief."'
SCHEMA_KEYS = """
output_schema.type = "object"
output_schema.required = ["reasoning", "quantity"]
output_schema.properties = { reasoning.type = "string", quantity = { type = "integer", minimum = 1 } }
"""
ORDER = {"reasoning": "A dozen.", "quantity": 12}
EFFORT_PATHS = {
    CHAT: "reasoning_effort",
    RESPONSES: "reasoning.effort",
    ANTHROPIC: "output_config.effort",
    BEDROCK: "outputConfig.effort",
}
TOKEN_LIMIT_PATHS = {
    CHAT: "max_completion_tokens",
    RESPONSES: "max_output_tokens",
    ANTHROPIC: "max_tokens",
    BEDROCK: "inferenceConfig.maxTokens",
}
# Some of these tables also get members from Jobspine, and `output_config.effort` conflicts with one.
EXTRA_BODIES = {
    CHAT: {"seed": 7, "metadata.team": "sales"},
    RESPONSES: {"reasoning.summary": "auto", "text.verbosity": "low"},
    ANTHROPIC: {"metadata.user_id": "sales", "output_config.effort": "max"},
    BEDROCK: {"inferenceConfig.stopSequences": ["END"], "additionalModelRequestFields.top_k": 5},
}
HEADER_KEYS = """
headers.X-Team = "sales"
headers.Authorization = { secret = "GATEWAY_TOKEN", prefix = "Bearer " }
"""
AZURE_PATH, AZURE_QUERY = "/openai/deployments/luna", "?api-version=2025-04-01-preview"


def build_config() -> str:
    tables = []
    for api in APIS:
        extra_body = "\n".join(f"extra_body.{path} = {json.dumps(value)}" for path, value in EXTRA_BODIES[api].items())
        for variant, model_keys, step_keys in [
            ("plain", "", ""),
            ("system", "", SYSTEM_KEY),
            ("blank-system", "", "system = \"{{ input.tone | default('') }} \""),
            ("effort", 'reasoning_effort = "low"', ""),
            ("step-effort", 'reasoning_effort = "low"', 'reasoning_effort = "xhigh"'),
            ("extra-body", f'reasoning_effort = "low"\n{extra_body}', SCHEMA_KEYS),
            ("headers", HEADER_KEYS, ""),
            ("native", 'reasoning_effort = "low"', SYSTEM_KEY + SCHEMA_KEYS),
            ("prompt", 'structured_output_mode = "prompt"', SYSTEM_KEY + SCHEMA_KEYS),
        ]:
            tables.append(format_job_type(api, variant, model_keys, step_keys))
    for api in OPENAI_APIS:
        tables.append(format_job_type(api, "temperature", 'reasoning_effort = "none"', "temperature = 0.2"))
        tables.append(format_job_type(api, "azure").replace("/v1", AZURE_PATH + AZURE_QUERY))
        endpoint = api.path.replace("/v1", AZURE_PATH) + AZURE_QUERY
        tables.append(format_job_type(api, "azure-endpoint").replace("/v1", endpoint))
    tables.append(format_job_type(ANTHROPIC, "no-thinking", 'reasoning_effort = "none"'))
    return "".join(tables)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with start_job_runner(tmp_path_factory.mktemp("providers"), build_config()) as job_runner:
        yield job_runner


def parametrize_apis(apis=APIS):
    return pytest.mark.parametrize("api", apis, ids=lambda api: api.name)


def get_field(body: dict, path: str):
    for key in path.split("."):
        body = body[int(key) if key.isdigit() else key]
    return body


def replace_field(body: dict, path: str, value) -> dict:
    body = copy.deepcopy(body)
    parent_path, _, key = path.rpartition(".")
    (get_field(body, parent_path) if parent_path else body)[key] = value
    return body


@parametrize_apis()
def test_plain_request_has_prompt_token_limit_and_credentials(runner, api):
    job = runner.run_job(api, "plain", "Twelve chairs.")
    (request,), (body,) = job.requests, job.bodies
    assert job.result == "Twelve chairs."
    assert unquote(request.path) == api.path
    assert api.list_messages(body) == [USER_MESSAGE]
    assert get_field(body, TOKEN_LIMIT_PATHS[api]) == 4000
    assert request.headers["content-type"] == "application/json"
    if api is BEDROCK:
        assert "/us-east-1/bedrock/aws4_request" in request.headers["authorization"]
    elif api is ANTHROPIC:
        assert (body["model"], request.headers["x-api-key"]) == (api.model, SECRETS["PROVIDER_KEY"])
        assert request.headers["anthropic-version"] == "2023-06-01"
    else:
        assert (body["model"], request.headers["authorization"]) == (api.model, f"Bearer {SECRETS['PROVIDER_KEY']}")
        assert "api-key" not in request.headers


@parametrize_apis()
def test_validator_rejects_corrupted_request(runner, api):
    """The negative control: each change to a valid request must be reported."""
    (body,) = runner.run_job(api, "native", json.dumps(ORDER)).bodies
    message_path = "input.0" if api is RESPONSES else "messages.0"
    for path, value in [
        ("unknown_key", 1),
        (f"{message_path}.unknown_key", 1),
        (f"{message_path}.role", "narrator"),
        (f"{message_path}.content", [{"type": "text", "text": "Hello", "unknown_key": 1}]),
        (TOKEN_LIMIT_PATHS[api], "4000"),
        (EFFORT_PATHS[api], 1),
    ]:
        assert api.list_request_errors(replace_field(body, path, value)), path


def test_responses_request_disables_storage(runner):
    assert runner.run_job(RESPONSES, "plain", "Done.").bodies[0]["store"] is False


@parametrize_apis()
def test_system_prompt_is_sent_unless_blank(runner, api):
    (body,) = runner.run_job(api, "system", "Done.").bodies
    assert api.list_messages(body) == [("system", "Be brief."), USER_MESSAGE]
    (body,) = runner.run_job(api, "blank-system", "Done.").bodies
    assert api.list_messages(body) == [USER_MESSAGE]


@parametrize_apis()
@pytest.mark.parametrize(("variant", "expected_effort"), [("effort", "low"), ("step-effort", "xhigh")])
def test_reasoning_effort_comes_from_step_or_else_model(runner, api, variant, expected_effort):
    (body,) = runner.run_job(api, variant, "Done.").bodies
    assert get_field(body, EFFORT_PATHS[api]) == expected_effort


@parametrize_apis(OPENAI_APIS)
def test_temperature_is_sent_with_reasoning_effort_none(runner, api):
    (body,) = runner.run_job(api, "temperature", "Done.").bodies
    assert (get_field(body, EFFORT_PATHS[api]), body["temperature"]) == ("none", 0.2)


def test_reasoning_effort_none_disables_anthropic_thinking(runner):
    (body,) = runner.run_job(ANTHROPIC, "no-thinking", "Done.").bodies
    assert body["thinking"] == {"type": "disabled"}
    assert "output_config" not in body


@parametrize_apis()
def test_extra_body_is_merged_without_replacing_own_fields(runner, api):
    (body,) = runner.run_job(api, "extra-body", json.dumps(ORDER)).bodies
    expected = EXTRA_BODIES[api] | {EFFORT_PATHS[api]: "low", TOKEN_LIMIT_PATHS[api]: 4000}
    assert {path: get_field(body, path) for path in expected} == expected
    assert api.get_native_schema(body)


@parametrize_apis()
def test_configured_headers_override_defaults(runner, api):
    (request,) = runner.run_job(api, "headers", "Done.").requests
    assert request.headers["x-team"] == "sales"
    assert request.headers["authorization"] == f"Bearer {SECRETS['GATEWAY_TOKEN']}"
    assert "x-amz-date" not in request.headers


@parametrize_apis(OPENAI_APIS)
@pytest.mark.parametrize("variant", ["azure", "azure-endpoint"])
def test_azure_url_keeps_query_and_gets_api_key_header(runner, api, variant):
    (request,) = runner.run_job(api, variant, "Done.").requests
    assert request.path == api.path.replace("/v1", AZURE_PATH) + AZURE_QUERY
    assert request.headers["api-key"] == SECRETS["PROVIDER_KEY"]
    assert request.headers["authorization"] == f"Bearer {SECRETS['PROVIDER_KEY']}"


@parametrize_apis()
def test_native_schema_keeps_property_order_and_system_prompt(runner, api):
    job = runner.run_job(api, "native", json.dumps(ORDER))
    (body,) = job.bodies
    assert job.result == ORDER
    assert list(api.get_native_schema(body)["properties"]) == ["reasoning", "quantity"]
    assert api.list_messages(body) == [("system", "Be brief."), USER_MESSAGE]


@parametrize_apis()
def test_prompt_mode_appends_schema_to_system_prompt(runner, api):
    job = runner.run_job(api, "prompt", f"Here it is:\n```json\n{json.dumps(ORDER)}\n```")
    (body,) = job.bodies
    assert job.result == ORDER
    assert api.get_native_schema(body) is None
    (role, system), user_message = api.list_messages(body)
    assert (role, user_message) == ("system", USER_MESSAGE)
    assert system.startswith("Be brief.")
    assert system.index('"reasoning"') < system.index('"quantity"') < system.index('"minimum"')


@parametrize_apis()
@pytest.mark.parametrize("variant", ["native", "prompt"])
def test_repair_request_shows_rejected_output_and_violation(runner, api, variant):
    rejected_output = json.dumps(ORDER | {"quantity": -3})
    job = runner.run_job(api, variant, rejected_output, json.dumps(ORDER))
    first_body, repair_body = job.bodies
    assert job.result == ORDER
    *history, (role, violations) = api.list_messages(repair_body)
    assert history == [*api.list_messages(first_body), ("assistant", rejected_output)]
    assert role == "user" and "quantity" in violations and "minimum" in violations
    assert api.get_native_schema(repair_body) == api.get_native_schema(first_body)
