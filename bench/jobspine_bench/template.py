"""Reads memory sizes, triggers and indexes from template.yaml, so that the cost model matches the deployment."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
FUNCTIONS = ("gate", "worker", "webhook", "export", "scheduler", "admin")


@cache
def _load_template() -> Any:
    # This loader keeps every scalar as text and ignores CloudFormation's tags.
    return yaml.load((ROOT / "template.yaml").read_text(), yaml.BaseLoader)


def _resolve_integer(value: str | list[str]) -> int:
    if isinstance(value, list):
        # An `!If`. For the properties read here, the last branch refers to the parameter with the default value.
        value = value[-1]
    parameter = _load_template()["Parameters"].get(value)
    return int(parameter["Default"] if parameter else value)


def _get_properties(resource: str) -> Any:
    return _load_template()["Resources"][resource]["Properties"]


def get_memory_mb(function: str) -> int:
    return _resolve_integer(_get_properties(f"{function.title()}Function")["MemorySize"])


def get_max_concurrency(function: str) -> int:
    return _resolve_integer(_get_properties(f"{function.title()}Trigger")["ScalingConfig"]["MaximumConcurrency"])


def get_jobs_per_worker() -> int:
    return _resolve_integer("JobsPerWorker")


@cache
def get_table(name: str) -> Any:
    tables = (
        resource["Properties"]
        for resource in _load_template()["Resources"].values()
        if resource["Type"] == "AWS::DynamoDB::Table"
    )
    return next(properties for properties in tables if properties["TableName"].endswith(f"-{name}"))


def get_key_names(table_or_index: Any) -> list[str]:
    return [key["AttributeName"] for key in table_or_index["KeySchema"]]
