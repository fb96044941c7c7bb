"""Builds fragments of `jobspine.toml`."""

import json

_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "items": {"type": "array"}}}
Step = dict[str, object]


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {_format_value(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_format_value, value))}]" if isinstance(value, list) else json.dumps(value)


def format_job_type(name: str, steps: list[Step], schema: object = _SCHEMA) -> str:
    lines = [f"[job_types.{name}]", f"schemas = {_format_value({'1': schema})}", 'budget_usd = "100"']
    for index, step in enumerate(steps):
        lines += [f"[[job_types.{name}.steps]]", f'name = "s{index}"']
        lines += [f"{key} = {_format_value(value)}" for key, value in step.items()]
    return "\n".join(lines) + "\n"


def _get_input_expressions(step_count: int) -> list[str]:
    """Each step's input is the full output of the previous step, as in the peers' benchmarks."""
    return ["input.text", *(f"steps.s{index}" for index in range(step_count - 1))]


def format_value_job_type(name: str, step_count: int = 3) -> str:
    return format_job_type(name, [{"value": expression} for expression in _get_input_expressions(step_count)])


def build_model_step(expression: str, model: str = "mock") -> Step:
    return {"model": model, "prompt": f"{{{{ {expression} }}}}", "max_tokens": 600}


def format_model_job_type(name: str, step_count: int = 3) -> str:
    return format_job_type(name, [build_model_step(expression) for expression in _get_input_expressions(step_count)])


def format_model(url: str, name: str = "mock", limits: str = "max_concurrency = 1000") -> str:
    return f"""[models.{name}]
provider = "openai"
model = "{name}"
base_url = "{url}/v1"
{limits}
price = {{ ref = "bench", input = "0.15", output = "0.60" }}
"""
