"""The gate's peak memory and response time for bodies of about 4 MB that are expensive to parse or validate."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .. import config
from ..mocks import MockReceiver
from ..report import check_at_most
from ..run import BenchmarkRun, Measure
from ..testbed import open_testbed
from ..web import Message

MEMORY_TARGET_MB = 128
TIMEOUT_S = 29


def _join_array(elements: Iterable[str]) -> str:
    return f"[{','.join(elements)}]"


def _build_numbers(size: int) -> str:
    return _join_array("1" * (size // 2))


def _build_keys(size: int) -> str:
    return "{" + ",".join(f'"{index:05x}":1' for index in range(size // 10)) + "}"


@dataclass(frozen=True)
class GateCase:
    label: str
    schema: object
    # Takes the approximate size in bytes, and returns the submission's `input`, or the whole body for another `path`.
    build_json: Callable[[int], str]
    # A valid body may also get 400, for exceeding a validation limit.
    expected_statuses: tuple[int, ...] = (202, 400)
    path: str = "/v1/jobs"
    # Sends the body again under the same idempotency key, with other whitespace.
    is_repeated: bool = False
    time_target_s: float | None = None

    def build_bodies(self, size: int, receiver_url: str) -> list[bytes]:
        text = self.build_json(size).replace("RECEIVER_URL", receiver_url)
        if self.path == "/v1/jobs":
            text = f'{{"job_type":"hostile","schema_version":"1","input":{text}}}'
        return [text.encode(), text.replace(",", " ,\n", 1000).encode()][: 1 + self.is_repeated]

    async def __call__(self, run: BenchmarkRun) -> None:
        async with open_testbed(run, config.format_job_type("hostile", [{"value": "1"}], self.schema)) as testbed:
            gate = await testbed.start_container("gate")
            headers = {"authorization": f"Bearer {testbed.stack.tenant.key}", "content-type": "application/json"}
            headers["idempotency-key"] = "hostile"
            for body in self.build_bodies(
                run.select_size(4_000_000, 40_000), await testbed.scope.serve(MockReceiver())
            ):
                start_time = time.perf_counter()
                try:
                    response = await asyncio.wait_for(
                        gate.send(Message(f"POST {self.path} -", headers, body)), TIMEOUT_S
                    )
                except TimeoutError:
                    raise TimeoutError(f"the gate did not respond within its timeout of {TIMEOUT_S} s") from None
                duration_s = time.perf_counter() - start_time
                if response.status not in self.expected_statuses:
                    raise RuntimeError(
                        f"expected {self.expected_statuses}, got {response.status}: {response.body[:200]!r}"
                    )
            note = f"{response.status} in {duration_s:.2f} s {response.json().get('detail', '')[:100]}"
            run.report(testbed.check_peak_memory(f"Gate: {self.label}", "gate", note, MEMORY_TARGET_MB))
            if self.time_target_s:
                run.report(check_at_most(f"Gate: time for {self.label}", duration_s, "s", self.time_target_s))


_SHORT_LIST_OR_NULL = {"anyOf": [{"type": "array", "maxItems": 100, "items": {"type": "string"}}, {"type": "null"}]}
_NESTED_ARRAYS = {"type": "array", "items": {"$ref": "#"}}
_INTEGER_MAP = {"type": "object", "additionalProperties": {"type": "integer"}}
_UNIQUE_ITEMS = {"type": "array", "uniqueItems": True}

CASES: dict[str, Measure] = {
    "gate-any-of": GateCase("2 million numbers against anyOf", _SHORT_LIST_OR_NULL, _build_numbers, (400,)),
    "gate-empty-arrays": GateCase("[[],[],…]", _NESTED_ARRAYS, lambda size: _join_array(["[]"] * (size // 3))),
    "gate-nested": GateCase(
        "33,000 arrays of depth 60", _NESTED_ARRAYS, lambda size: _join_array(["[" * 60 + "]" * 60] * (size // 121))
    ),
    "gate-too-deep": GateCase(
        "one array of depth 2 million", _NESTED_ARRAYS, lambda size: "[" * (size // 2) + "]" * (size // 2), (400,)
    ),
    "gate-keys": GateCase("400,000 keys", _INTEGER_MAP, _build_keys),
    "gate-unique-numbers": GateCase(
        "uniqueItems on 570,000 numbers", _UNIQUE_ITEMS, lambda size: _join_array(map(str, range(size // 7)))
    ),
    "gate-unique-objects": GateCase(
        "uniqueItems on 300,000 objects",
        _UNIQUE_ITEMS,
        lambda size: _join_array(f'{{"a":{index}}}' for index in range(size // 13)),
    ),
    "gate-closed": GateCase(
        "400,000 keys against additionalProperties = false",
        {"type": "object", "properties": {"text": {"type": "string"}}, "additionalProperties": False},
        _build_keys,
        (400,),
    ),
    "gate-repeated-numbers": GateCase(
        "2 million numbers, repeated with other whitespace", {"type": "array"}, _build_numbers, (202,), is_repeated=True
    ),
    "gate-repeated-keys": GateCase(
        "400,000 keys, repeated with other whitespace", {"type": "object"}, _build_keys, (202,), is_repeated=True
    ),
    "gate-topics": GateCase(
        "an endpoint with a million topics",
        {"type": "object"},
        lambda size: '{"url":"RECEIVER_URL","topics":' + _join_array(['"a"'] * (size // 4)) + "}",
        (400,),
        "/v1/endpoints",
    ),
    "gate-pattern": GateCase(
        "a lookahead pattern on 200 KB",
        {"type": "string", "pattern": r"(?=.*\d)[a-z]"},
        lambda size: f'"{"a" * (size // 20)}"',
        (400,),
        time_target_s=1,
    ),
}
