"""The loads of the tenant isolation measures. Each belongs to its own tenant."""

import asyncio
import json
from collections.abc import Callable

from .api import TEXT, Api, build_submission
from .mocks import MockReceiver
from .scope import run_concurrently
from .testbed import SLOW_MODELS, Testbed

MONTHLY_BUDGET_USD = "0.002"
PACED_EXPORT_COUNT = 10


async def _submit_jobs(api: Api, count: int, build_body: Callable[[int], bytes]) -> None:
    await run_concurrently(count, 8, lambda index: api.submit(build_body(index)))


async def _submit_text_jobs(api: Api, count: int, job_type: str, text: str = TEXT) -> None:
    """The texts differ, because outage detection counts distinct requests."""
    await _submit_jobs(api, count, lambda index: build_submission(job_type, {"text": f"{index} {text}"}))


def _get_large_body_bytes(testbed: Testbed) -> int:
    return testbed.run.select_size(4_000_000, 40_000)


async def queue_large_jobs(testbed: Testbed) -> None:
    await _submit_text_jobs(await testbed.add_tenant("large"), 20, "slow", "x" * _get_large_body_bytes(testbed))


async def queue_slow_jobs(testbed: Testbed) -> None:
    """Half as many again as two workers have job slots."""
    await _submit_text_jobs(await testbed.add_tenant("slow"), testbed.run.select_size(600, 48), "slow")


async def queue_concurrent_calls(testbed: Testbed) -> None:
    """100 jobs of 16 concurrent calls on four models, so at least one of two workers has 800 calls to make."""
    count = testbed.run.select_size(100, 4)

    def build_body(index: int) -> bytes:
        return build_submission(f"each_{SLOW_MODELS[index % 4]}", {"items": [f"{index}.{n}" for n in range(16)]})

    await _submit_jobs(await testbed.add_tenant("sockets"), count, build_body)


async def queue_budget_jobs(testbed: Testbed) -> None:
    await _submit_text_jobs(await testbed.add_tenant("budget", monthly_budget_usd=MONTHLY_BUDGET_USD), 40, "medium")


async def queue_service_jobs(testbed: Testbed) -> None:
    await _submit_text_jobs(await testbed.add_tenant("service"), testbed.run.select_size(300, 30), "service")


async def queue_sleeps(testbed: Testbed) -> int:
    """Returns the number of sleeps."""
    count = testbed.run.select_size(1000, 50)
    await (await testbed.add_tenant("sleeps")).submit(build_submission("sleeps", {"items": list(range(count))}))
    return count


async def queue_quota_backlog(testbed: Testbed) -> None:
    await _submit_text_jobs(await testbed.add_tenant("quota"), testbed.run.select_size(3000, 100), "limited")


async def queue_tenant_backlogs(testbed: Testbed, tenant_count: int, job_count: int, job_type: str = "fast") -> None:
    """Distributes `job_count` jobs round-robin over `tenant_count` tenants."""
    apis: list[Api] = []

    async def add_tenant(index: int) -> None:
        apis.append(await testbed.add_tenant(f"tenant{index}"))

    await run_concurrently(tenant_count, 8, add_tenant)
    await run_concurrently(job_count, 8, lambda index: apis[index % tenant_count].submit(build_submission(job_type)))


async def queue_json_items(testbed: Testbed) -> None:
    """Eight jobs of 1,000 items. The model echoes `text`, which is 3 KB of small JSON objects."""
    text = json.dumps({"rows": [{"id": index, "tag": "a"} for index in range(128)]})
    body = build_submission("json_items", {"text": text, "items": list(range(testbed.run.select_size(1000, 10)))})
    await _submit_jobs(await testbed.add_tenant("json-items"), 8, lambda _: body)


async def queue_small_maps(testbed: Testbed) -> None:
    """Two jobs, each with two `for_each` steps over 4 MB: 1,000 items of 400 single-key maps."""
    items = [[{"a": 1}] * 400] * (_get_large_body_bytes(testbed) // 4000)
    body = build_submission("small_maps", {"items": items})
    await _submit_jobs(await testbed.add_tenant("small-maps"), 2, lambda _: body)


async def queue_large_steps(testbed: Testbed) -> None:
    """100 steps that each return 4 MB and read only the previous step."""
    await _submit_text_jobs(await testbed.add_tenant("steps"), 1, "steps", "x" * _get_large_body_bytes(testbed))


async def queue_retained_steps(testbed: Testbed) -> None:
    """100 steps that each return 4 MB, and a last step that reads them all."""
    api = await testbed.add_tenant("retained-steps")
    await _submit_text_jobs(api, 1, "retained_steps", "x" * _get_large_body_bytes(testbed))


async def start_paced_exports(testbed: Testbed) -> None:
    """Each export reads 60 jobs at one a second. No worker needs to run those jobs."""
    api = await testbed.add_tenant("exports")
    await _submit_text_jobs(api, 60, "fast")
    # If the exports were queued first, one container would receive all ten in its batch and leave the other idle.
    await testbed.start_consumers("export")
    for _ in range(PACED_EXPORT_COUNT):
        await api.call("POST", "/v1/exports", {"source": "jobs", "format": "csv", "batch": 1, "rate": 1})
        await asyncio.sleep(0.1)


async def queue_hanging_deliveries(testbed: Testbed, admin: Api) -> None:
    """40 events for 100 endpoints that never respond. A delivery is stored with the lease duration of `admin`."""
    api, url = await testbed.add_tenant("hanging"), await testbed.scope.serve(MockReceiver())
    for index in range(100):
        await api.call("POST", "/v1/endpoints", {"url": f"{url}/hang/{index}", "topics": ["*"]})
    for _ in range(testbed.run.select_size(40, 2)):
        await admin.call("POST", "/admin/v1/events", {"tenant": "hanging", "topic": "order.paid", "payload": {}})
