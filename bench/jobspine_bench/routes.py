"""Discovers the GET routes in both OpenAPI documents, so that new routes are timed automatically."""

import time
from collections.abc import Awaitable, Callable
from statistics import median

from .stack import Stack

Action = Callable[[], Awaitable[object]]
SEARCH_ROUTES = (
    "/admin/v1/jobs?tenant={tenant}",
    "/admin/v1/jobs?status=failed",
    "/admin/v1/jobs?tenant={tenant}&status=running",
    "/admin/v1/jobs?status=running",
    "/admin/v1/jobs?job_type=matches_nothing",
    "/admin/v1/jobs?failure_code=JOB_STOPPED",
    "/admin/v1/usage?group_by=tenant,job_type,model,day",
    "/admin/v1/rejects?grouped=true",
)


async def discover_get_routes(stack: Stack, job_id: str, endpoint_id: str, export_id: str) -> dict[str, str]:
    """Maps each route template to a concrete request path."""
    names = list(SEARCH_ROUTES)
    for api, document in ((stack.tenant, "/openapi.json"), (stack.admin, "/admin/v1/openapi.json")):
        names += [path for path, methods in (await api.call("GET", document))["paths"].items() if "get" in methods]

    def format_path(name: str) -> str:
        return name.format(
            job_id=export_id if "/exports/" in name else job_id, tenant="demo", endpoint_id=endpoint_id, n=0
        )

    # The admin export routes cannot read a tenant's export, and share their code with the tenant routes.
    return {name: format_path(name) for name in sorted(names) if not name.startswith("/admin/v1/exports/")}


async def measure_median_ms(action: Action, round_count: int, wait_for_idle: Action | None = None) -> float:
    """Times `action` after one warm-up round. `wait_for_idle` runs after each round and is not timed."""
    samples = []
    for _ in range(round_count + 1):
        start_time = time.perf_counter()
        await action()
        samples.append((time.perf_counter() - start_time) * 1000)
        if wait_for_idle:
            await wait_for_idle()
    return median(samples[1:])
