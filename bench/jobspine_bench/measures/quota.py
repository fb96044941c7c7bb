"""A backlog on a provider's request quota: how much of it is used, and what the throttling costs."""

import asyncio
from functools import partial

from .. import aws, loads
from ..probes import START_TARGET_S, THROTTLED_START_TARGET_S, check_latencies, sample_latencies
from ..report import check_at_least, check_at_most
from ..run import BenchmarkRun, Measure
from ..scope import wait_until
from ..testbed import QUOTA_PER_S, count_failures, format_counts, open_testbed

INTERVAL_S = 5


def _count_by_interval(times: list[float], start_time: int, duration_s: int) -> list[int]:
    offsets_s = [time - start_time for time in times if time < start_time + duration_s]
    return [sum(offset // INTERVAL_S == index for offset in offsets_s) for index in range(duration_s // INTERVAL_S)]


async def _measure_quota(label: str, model_limits: str, run: BenchmarkRun) -> None:
    duration_s = run.select_size(45, 5)
    async with open_testbed(run, model_limits=model_limits) as testbed:
        await loads.queue_quota_backlog(testbed)
        limited_probe = testbed.create_job_probe(await testbed.add_quiet_tenant(), "limited")
        other_probe = testbed.create_job_probe(await testbed.add_quiet_tenant("quiet2"), "fast")
        await testbed.start_workers()
        provider = testbed.limited_model
        await wait_until(lambda: provider.accepted_times, "the first call", 30)
        timer = testbed.scope.start_task(asyncio.sleep(duration_s))
        limited_latencies_s, other_latencies_s = await asyncio.gather(
            *(sample_latencies(run, probe, lambda: not timer.done()) for probe in (limited_probe, other_probe))
        )
        await timer

        # The window starts with the clock second of the first call, so it includes learning the rate.
        accepted_counts, rejected_counts = (
            _count_by_interval(times, int(provider.accepted_times[0]), duration_s)
            for times in (provider.accepted_times, provider.rejected_times)
        )
        used_percent = 100 * sum(accepted_counts) / (QUOTA_PER_S * duration_s)
        note = f"in {duration_s} s; successes per {INTERVAL_S} s: {accepted_counts}"
        run.report(check_at_least(f"{label}: quota used", used_percent, "%", 90, note))
        rejection_ratio = sum(rejected_counts) / sum(accepted_counts)
        note = f"rejections per {INTERVAL_S} s: {rejected_counts}"
        run.report(check_at_most(f"{label}: rejections per success", rejection_ratio, "", 0.1, note))
        note = f"to its accepted call; {await testbed.describe_waits()}"
        run.report(
            check_latencies(
                run, f"{label}: quiet job on that model", limited_latencies_s, THROTTLED_START_TARGET_S, note
            )
        )
        run.report(check_latencies(run, f"{label}: quiet job on another model", other_latencies_s, START_TARGET_S))

        rows = await aws.scan_table(testbed.stack.dynamodb, "cognitive_cost", "outcome")
        error_row_count = sum(row["outcome"] == "error" for row in rows)
        note = f"the target is one per throttled step; {len(provider.rejected_times):,} rejections"
        step_count = len(provider.rejected_body_hashes)
        run.report(check_at_most(f"{label}: error cost rows", error_row_count, "", step_count, note))
        note = "outages in the overview, and ModelDown metrics"
        run.report(check_at_most(f"{label}: outage reports", await testbed.count_outages(), "", 0, note))
        outcomes = await testbed.count_outcomes()
        run.report(check_at_most(f"{label}: failed jobs", count_failures(outcomes), "", 0, format_counts(outcomes)))


CASES: dict[str, Measure] = {
    "learned": partial(_measure_quota, "Quota, unconfigured", ""),
    "configured": partial(_measure_quota, "Quota, configured", f"requests_per_minute = {QUOTA_PER_S * 60}"),
}
