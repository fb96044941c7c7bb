"""The measures, keyed by their command-line name."""

from ..run import Measure
from . import (
    backlog,
    bill,
    exports,
    gate,
    gate_peaks,
    isolation,
    jobs,
    kills,
    memory,
    peaks,
    quota,
    stored,
    tenants,
    webhooks,
    wide,
)

DEFAULT_MEASURES: dict[str, Measure] = {
    "gate": gate.measure_cpu,
    "jobs": jobs.measure_throughput,
    "bill": bill.measure_cost,
    "trips": gate.measure_round_trips,
    "largest": memory.measure_largest_job,
    "waiting": memory.measure_waiting_jobs,
    "items": memory.measure_item_scaling,
    "zips": memory.measure_zip_sizes,
    "export": exports.measure_export,
    "encoder": exports.measure_encoder,
    "webhooks": webhooks.measure_deliveries,
}
MEASURES: dict[str, Measure] = DEFAULT_MEASURES | {
    "export-million": exports.measure_million_row_export,
    "kills": kills.measure_crash_recovery,
    "backlog": backlog.measure_backlog,
    "stored": stored.measure_read_latency,
    "wide": wide.measure_scaling,
    "tenants": tenants.measure_fair_scheduling,
}
# Measures that consist of independent cases: a summary, and the cases by name.
CASE_GROUPS: dict[str, tuple[str, dict[str, Measure]]] = {
    "isolation": ("A quiet tenant's start latency beside another tenant's load", isolation.CASES),
    "quota": ("3,000 jobs on a provider that allows 10 requests a second", quota.CASES),
    "peaks": ("Peak memory of each function under its MemorySize", gate_peaks.CASES | peaks.CASES),
}


def select_measures(name: str) -> dict[str, Measure]:
    """Returns the measure `name`, every case of the group `name`, or the case `GROUP:CASE`. Empty if it is unknown."""
    cases = {f"{group}:{key}": case for group, (_, cases) in CASE_GROUPS.items() for key, case in cases.items()}
    return {key: measure for key, measure in (MEASURES | cases).items() if name in (key, key.partition(":")[0])}
