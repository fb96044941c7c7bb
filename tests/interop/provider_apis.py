"""A mock of each provider API, whose requests and responses are checked against the official SDK's types."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import anthropic.types
import botocore.loaders
import botocore.model
import botocore.validate
import jsonschema_rs
import openai.types.chat
import openai.types.responses
import pydantic
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from harness import MockServer, RecordedRequest, Stack, Tenant
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic.json_schema import GenerateJsonSchema

SECRETS = {"PROVIDER_KEY": "mock-provider-key", "GATEWAY_TOKEN": "mock-gateway-token"}


class ClosedSchemaGenerator(GenerateJsonSchema):
    """Rejects unknown keys, which Pydantic ignores in a TypedDict and the SDKs' models allow."""

    def typed_dict_schema(self, schema):
        return {"additionalProperties": False} | super().typed_dict_schema(schema)

    def model_schema(self, schema):
        return super().model_schema(schema) | {"additionalProperties": False}

    def handle_invalid_for_json_schema(self, schema, error_info):
        """A type with no JSON form, such as a file object, matches nothing."""
        return {"not": {}}


@functools.cache
def build_validator(sdk_type: type):
    """Uses JSON Schema, because Pydantic validates the SDKs' `Iterable` fields only when they are iterated."""
    return jsonschema_rs.validator_for(
        pydantic.TypeAdapter(sdk_type).json_schema(schema_generator=ClosedSchemaGenerator)
    )


def list_type_errors(sdk_type: type, value: dict) -> list[str]:
    return [f"{error.instance_path}: {error.message}" for error in build_validator(sdk_type).iter_errors(value)]


def join_text(content: str | list[dict]) -> str:
    return content if isinstance(content, str) else "".join(block["text"] for block in content)


def list_turns(system: str | list[dict] | None, messages: list[dict]) -> list[tuple[str, str]]:
    turns = [(message["role"], join_text(message["content"])) for message in messages]
    return turns if system is None else [("system", join_text(system)), *turns]


class ChatApi:
    name, model = "chat", "gpt-6-luna"
    path = "/v1/chat/completions"
    config = 'provider = "openai"\nbase_url = "MOCK_URL/v1"\napi_key_secret = "PROVIDER_KEY"'

    def list_request_errors(self, body: dict) -> list[str]:
        return list_type_errors(CompletionCreateParamsNonStreaming, body)

    def list_messages(self, body: dict) -> list[tuple[str, str]]:
        return list_turns(None, body["messages"])

    def get_native_schema(self, body: dict) -> dict | None:
        if "response_format" not in body:
            return None
        assert body["response_format"]["json_schema"]["strict"] is True
        return body["response_format"]["json_schema"]["schema"]

    def build_response(self, text: str) -> dict:
        return openai.types.chat.ChatCompletion(
            id="chatcmpl-1",
            object="chat.completion",
            created=1,
            model=self.model,
            choices=[{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}],
            usage={"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
        ).model_dump(mode="json", by_alias=True)


class ResponsesApi:
    name, model = "responses", "gpt-6-luna"
    path = "/v1/responses"
    config = f'{ChatApi.config}\napi_type = "responses"'

    def list_request_errors(self, body: dict) -> list[str]:
        return list_type_errors(ResponseCreateParamsNonStreaming, body)

    def list_messages(self, body: dict) -> list[tuple[str, str]]:
        return list_turns(body.get("instructions"), body["input"])

    def get_native_schema(self, body: dict) -> dict | None:
        if "format" not in body.get("text", {}):
            return None
        assert body["text"]["format"]["strict"] is True
        return body["text"]["format"]["schema"]

    def build_response(self, text: str) -> dict:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return openai.types.responses.Response(
            id="resp_1",
            object="response",
            created_at=1,
            model=self.model,
            status="completed",
            output=[
                {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Private."}]},
                {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content},
            ],
            parallel_tool_calls=True,
            tool_choice="auto",
            tools=[],
            usage={
                "input_tokens": 100,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": 10,
                "output_tokens_details": {"reasoning_tokens": 4},
                "total_tokens": 110,
            },
        ).model_dump(mode="json", by_alias=True)


class AnthropicApi:
    name, model = "anthropic", "claude-haiku-5-5"
    path = "/v1/messages"
    config = 'provider = "anthropic"\nbase_url = "MOCK_URL"\napi_key_secret = "PROVIDER_KEY"'

    def list_request_errors(self, body: dict) -> list[str]:
        return list_type_errors(MessageCreateParamsNonStreaming, body)

    def list_messages(self, body: dict) -> list[tuple[str, str]]:
        return list_turns(body.get("system"), body["messages"])

    def get_native_schema(self, body: dict) -> dict | None:
        return body.get("output_config", {}).get("format", {}).get("schema")

    def build_response(self, text: str) -> dict:
        return anthropic.types.Message(
            id="msg_1",
            type="message",
            role="assistant",
            model=self.model,
            content=[{"type": "thinking", "thinking": "Private.", "signature": "c2ln"}, {"type": "text", "text": text}],
            stop_reason="end_turn",
            usage={"input_tokens": 100, "output_tokens": 10},
        ).model_dump(mode="json", by_alias=True)


def list_enum_errors(value, shape: botocore.model.Shape) -> Iterator[str]:
    """botocore's validator does not check enum values."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, member in value.items():
            yield from list_enum_errors(member, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            yield from list_enum_errors(item, shape.member)
    elif shape.type_name == "string" and shape.enum and value not in shape.enum:
        yield f"{shape.name}: {value!r} is not one of {shape.enum}"


def list_shape_errors(value: dict, shape: botocore.model.Shape) -> list[str]:
    report = botocore.validate.ParamValidator().validate(value, shape)
    return report.generate_report().splitlines() or list(list_enum_errors(value, shape))


class ConverseApi:
    name, model = "bedrock", "us.anthropic.claude-haiku-5-5-v1:0"
    path = f"/model/{model}/converse"
    config = 'provider = "bedrock"\nbase_url = "MOCK_URL"\nregion = "us-east-1"'

    @functools.cached_property
    def operation(self) -> botocore.model.OperationModel:
        description = botocore.loaders.Loader().load_service_model("bedrock-runtime", "service-2")
        return botocore.model.ServiceModel(description).operation_model("Converse")

    def list_request_errors(self, body: dict) -> list[str]:
        # `modelId` is a parameter of the operation, but is sent in the path.
        return list_shape_errors(body | {"modelId": self.model}, self.operation.input_shape)

    def list_messages(self, body: dict) -> list[tuple[str, str]]:
        return list_turns(body.get("system"), body["messages"])

    def get_native_schema(self, body: dict) -> dict | None:
        text_format = body.get("outputConfig", {}).get("textFormat")
        return text_format and json.loads(text_format["structure"]["jsonSchema"]["schema"])

    def build_response(self, text: str) -> dict:
        reasoning = {"reasoningContent": {"reasoningText": {"text": "Private.", "signature": "c2ln"}}}
        response = {
            "output": {"message": {"role": "assistant", "content": [reasoning, {"text": text}]}},
            "stopReason": "end_turn",
            "usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110},
            "metrics": {"latencyMs": 1},
        }
        assert list_shape_errors(response, self.operation.output_shape) == []
        return response


Api = ChatApi | ResponsesApi | AnthropicApi | ConverseApi
CHAT, RESPONSES, ANTHROPIC, BEDROCK = APIS = ChatApi(), ResponsesApi(), AnthropicApi(), ConverseApi()
OPENAI_APIS = CHAT, RESPONSES


def format_job_type(api: Api, variant: str, model_keys: str = "", step_keys: str = "") -> str:
    """Returns the TOML of a model and a one-step job type, both named `{api.name}-{variant}`."""
    name = f"{api.name}-{variant}"
    return f"""
[models.{name}]
model = "{api.model}"
{api.config}
{model_keys}

[job_types.{name}]
schemas.1 = {{ type = "object" }}

[[job_types.{name}.steps]]
name = "answer"
model = "{name}"
prompt = "Describe the order."
max_tokens = 4000
{step_keys}
"""


@dataclass
class CompletedJob:
    result: object
    requests: list[RecordedRequest]
    bodies: list[dict]


class JobRunner:
    def __init__(self, tenant: Tenant, server: MockServer):
        self.tenant, self.server = tenant, server

    def run_job(self, api: Api, variant: str, *response_texts: str) -> CompletedJob:
        """Asserts that the job completes with one call per response text, and that the SDK accepts each request."""
        responses = iter([(200, api.build_response(text)) for text in response_texts])
        self.server.handler = lambda _: next(responses, (400, {"error": {"message": "unexpected extra call"}}))
        self.server.requests.clear()
        job_id = self.tenant.submit(f"{api.name}-{variant}", {})
        job = self.tenant.wait_for_job(job_id)
        assert job["status"] == "completed", self.tenant.stack.admin.get(f"/jobs/{job_id}").text
        requests = list(self.server.requests)
        assert len(requests) == len(response_texts)
        bodies = [json.loads(request.body) for request in requests]
        for request, body in zip(requests, bodies, strict=True):
            assert api.list_request_errors(body) == [], body
            assert unquote(request.path).partition("?")[0].endswith(api.path.removeprefix("/v1"))
        return CompletedJob(job["result"], requests, bodies)


@contextlib.contextmanager
def start_job_runner(directory: Path, config: str) -> Iterator[JobRunner]:
    with MockServer(lambda _: (400, {})) as server:
        (directory / "jobspine.toml").write_text(config.replace("MOCK_URL", server.url))
        with Stack(directory, **SECRETS) as stack:
            yield JobRunner(Tenant(stack, "acme", directory), server)
