"""Checks the response vectors, which the Rust parser is tested against, with the providers' SDKs.

The vectors are model-written, not recorded from live APIs. A case's `expected` describes the first call of a plain
text step with the prompt "hi", max_tokens 1000, the key "key-123" and the prices below. Its `tokens` are the disjoint
buckets [input, cache_read, cache_write, output], where cache_write includes the writes at the extended price.
"""

import base64
import json
from decimal import Decimal

import botocore.session
import pytest
from anthropic.types import ErrorResponse, Message
from harness import ROOT
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from pydantic import BaseModel

VECTORS = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/vectors/responses/*.json"))}
RESPONSE_TYPES = {"openai_chat": ChatCompletion, "openai_responses": Response, "anthropic": Message}

# USD per million tokens: input, cache_read, cache_write, cache_write_extended, output.
BASE_PRICES = ("3", "0.3", "3.75", "6", "15")
TIER_PRICES = ("6", "0.6", "7.5", "12", "22.5")
TIER_ABOVE_INPUT_TOKENS = 100_000


def parametrize_cases(providers, predicate=lambda _: True):
    cases = [
        pytest.param(provider, case, id=f"{provider}: {case['name']}")
        for provider in providers
        for case in VECTORS[provider]["cases"]
        if predicate(case)
    ]
    assert cases, f"no case of {providers} matches the predicate"
    return pytest.mark.parametrize(("provider", "case"), cases)


def has_success_status(case):
    return case.get("status", 200) // 100 == 2


def is_priced(case):
    return case["expected"]["outcome"] == "ok"


def get_body(case):
    return case["body"] if "body" in case else json.loads(case["body_text"])


def assert_no_extra_fields(value):
    """The SDKs' models accept undeclared fields, which would hide a misspelled optional field."""
    if isinstance(value, BaseModel):
        assert not value.model_extra, f"{type(value).__name__} does not declare {list(value.model_extra)}"
        value = [field_value for _, field_value in value]
    if isinstance(value, list):
        for item in value:
            assert_no_extra_fields(item)


def assert_matches_shape(value, shape):
    """Unlike botocore's ParamValidator, also checks enums and expects blobs in their base64 wire format."""
    match shape.type_name:
        case "structure":
            assert set(shape.required_members) <= value.keys() <= shape.members.keys(), shape.name
            assert not shape.is_tagged_union or len(value) == 1, shape.name
            for name, member in value.items():
                assert_matches_shape(member, shape.members[name])
        case "list":
            assert isinstance(value, list), shape.name
            for item in value:
                assert_matches_shape(item, shape.member)
        case "string":
            assert isinstance(value, str), shape.name
            assert not shape.enum or value in shape.enum, shape.name
        case "integer" | "long":
            assert type(value) is int, shape.name
            assert value >= shape.metadata.get("min", value), shape.name
        case "blob":
            base64.b64decode(value, validate=True)
        case type_name:
            pytest.fail(f"shape {shape.name} has the unsupported type {type_name}")


def count_extended_write_tokens(usage):
    """Returns the 1-hour and 12-hour cache writes reported at any depth of `usage`."""
    if isinstance(usage, list):
        return sum(map(count_extended_write_tokens, usage))
    if not isinstance(usage, dict):
        return 0
    if usage.get("ttl") == "1h":
        return usage["inputTokens"]
    token_count = usage.get("ephemeral_1h_input_tokens", 0) + usage.get("ttl_12h_tokens", 0)
    return token_count + count_extended_write_tokens(list(usage.values()))


def compute_buckets(api, usage):
    """OpenAI's input count includes the cache counts. Anthropic's and Bedrock's exclude them."""
    match api:
        case "anthropic":
            keys = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
            return [usage.get(key) or 0 for key in keys]
        case "bedrock":
            keys = ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens", "outputTokens")
            return [usage.get(key, 0) for key in keys]
        case "chat":
            input_key, output_key = "prompt_tokens", "completion_tokens"
        case "responses":
            input_key, output_key = "input_tokens", "output_tokens"
    details = usage.get(f"{input_key}_details", {})
    read_tokens, write_tokens = details.get("cached_tokens", 0), details.get("cache_write_tokens", 0)
    return [usage[input_key] - read_tokens - write_tokens, read_tokens, write_tokens, usage[output_key]]


@pytest.fixture(scope="module")
def converse():
    return botocore.session.get_session().get_service_model("bedrock-runtime").operation_model("Converse")


@parametrize_cases(VECTORS)
def test_case_is_well_formed(provider, case):
    expected = case["expected"]
    assert [other["name"] for other in VECTORS[provider]["cases"]].count(case["name"]) == 1
    assert case.keys() - {"name", "status", "headers", "expected"} in ({"body"}, {"body_text"})
    assert expected.keys() - {"text", "tokens", "cost_usd", "error", "response_model", "service_tier"} == {
        "handling",
        "outcome",
    }
    assert expected["handling"] in ("used", "retried", "failed", "deferred")
    assert expected["outcome"] in ("ok", "error", "unknown")
    assert ("text" in expected) == (expected["handling"] == "used")
    assert ("tokens" in expected) == ("cost_usd" in expected) == is_priced(case)


@parametrize_cases(RESPONSE_TYPES, has_success_status)
def test_body_matches_sdk_type(provider, case):
    assert_no_extra_fields(RESPONSE_TYPES[provider].model_validate(get_body(case), strict=True))


@parametrize_cases(["anthropic"], lambda case: not has_success_status(case))
def test_error_body_matches_sdk_type(provider, case):
    ErrorResponse.model_validate(get_body(case), strict=True)


@parametrize_cases(["bedrock"], has_success_status)
def test_body_matches_service_model(provider, case, converse):
    assert_matches_shape(get_body(case), converse.output_shape)


@parametrize_cases([*RESPONSE_TYPES, "bedrock"], is_priced)
def test_tokens_match_usage(provider, case):
    assert case["expected"]["tokens"] == compute_buckets(VECTORS[provider]["api"], get_body(case)["usage"])


@parametrize_cases(VECTORS, is_priced)
def test_tokens_sum_to_reported_total(provider, case):
    usage = get_body(case)["usage"]
    total_tokens = usage.get("total_tokens", usage.get("totalTokens"))
    assert total_tokens in (None, sum(case["expected"]["tokens"]))


@parametrize_cases(VECTORS, is_priced)
def test_cost_matches_tokens(provider, case):
    input_tokens, read_tokens, write_tokens, output_tokens = case["expected"]["tokens"]
    extended_tokens = count_extended_write_tokens(get_body(case)["usage"])
    token_counts = (input_tokens, read_tokens, write_tokens - extended_tokens, extended_tokens, output_tokens)
    prices = TIER_PRICES if input_tokens + read_tokens + write_tokens > TIER_ABOVE_INPUT_TOKENS else BASE_PRICES
    cost_usd = sum(count * Decimal(price) for count, price in zip(token_counts, prices, strict=True)) / 1_000_000
    assert case["expected"]["cost_usd"] == f"{cost_usd.normalize():f}"
