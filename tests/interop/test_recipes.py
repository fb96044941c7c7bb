"""Runs the recipes of the operations manual verbatim, except for their dates, and checks each outcome."""

import csv
import json
import re
import textwrap
import threading
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from harness import (
    BINARY,
    ROOT,
    MockServer,
    Stack,
    Tenant,
    Terminal,
    handle_chat_completion,
    replace_required,
    wait_until,
)
from standardwebhooks import Webhook

MANUAL = ROOT / "docs/operations.md"
DATE_PATTERN = r"\d{4}-\d\d-\d\d(?:T[\d:]+Z)?"

MODEL_CONFIG = """
[models.mock]
provider = "openai"
model = "mock-1"
base_url = "PROVIDER/v1"
api_key_secret = "OPENAI_API_KEY"
price = { ref = "test", input = "1", output = "2" }
"""

OUTAGE_CONFIG = """
[job_types.summary]
schemas.1 = { type = "object" }
units = "1"
timeout = "4s"
steps = [{ name = "answer", model = "mock", prompt = "{{ input.text }}" }]

[job_types.report]
schemas.1 = { type = "object" }
units = "1"
steps = [{ name = "answer", model = "mock", prompt = "{{ input.text }}" }]
"""

LEAKED_KEY_CONFIG = """
[job_types.slow]
schemas.1 = { type = "object" }
steps = [{ name = "delay", sleep = "1h" }]
"""

# With `input.quote`, the refund's body depends on the prompt. `input.pause` keeps a job unfinished until the fix.
BAD_PROMPT_CONFIG = """
[job_types.summary]
schemas.1 = { type = "object" }
units = "4"
result = "steps.answer"

[[job_types.summary.steps]]
name = "answer"
model = "mock"
prompt = "Good {{ input.order }}"

[[job_types.summary.steps]]
name = "refund"
http = "SERVICE/refunds"
body = "{'order': input.order, 'reason': steps.answer if input.quote else 'late'}"

[[job_types.summary.steps]]
name = "delay"
when = "input.pause and 'Bad' in steps.answer"
sleep = "1h"
"""

MONTH_END_CONFIG = """
[job_types.summary]
schemas.1 = { type = "object" }
units = "input.units"
steps = [{ name = "answer", model = "mock", prompt = "{{ input.units }}" }, { name = "save", http = "SERVICE/save" }]
"""


def extract_recipe(heading: str) -> list[str]:
    """Returns the shell blocks of one section, including those indented in a list."""
    [section] = re.findall(rf"^## {heading}\n(.*?)(?=^## |\Z)", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```$", section, re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block) for block in blocks]


def run_block(terminal, block, dates=None, *, stdin="", expected_exit_code=0, **variables) -> str:
    """Runs `block` with the shell `variables` set. `dates` must have a replacement for each date in it."""
    script = re.sub(DATE_PATTERN, lambda match: dates[match[0]], block)
    bin_directory = terminal.directory / "bin"
    if not bin_directory.exists():
        bin_directory.mkdir()
        (bin_directory / "jobspine").symlink_to(BINARY)
    shell = Terminal(
        terminal.directory, **terminal.env | variables | {"PATH": f"{bin_directory}:{terminal.env['PATH']}"}
    )
    return shell.run(
        "bash", "-euo", "pipefail", "-c", script, stdin=stdin, expected_exit_code=expected_exit_code
    ).stdout


def take_timestamp() -> str:
    """Returns a time that is later than every earlier event and earlier than every later one, in milliseconds."""
    time.sleep(0.005)
    timestamp = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    time.sleep(0.005)
    return timestamp


def find_job_ids(text: str) -> set[str]:
    return set(re.findall(r"job_[0-9a-f]{32}", text))


def read_csv_rows(path) -> list[dict]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def wait_for_usage(operator, job_count: int) -> dict:
    """Returns acme's usage totals once they include `job_count` jobs."""

    def get_complete_totals():
        totals = operator.run_json("usage", "--tenant", "acme", "--since", "2020-01-01")["total"]
        return totals if totals["jobs"] >= job_count else None

    totals = wait_until(get_complete_totals, f"usage of {job_count} jobs")
    assert totals["jobs"] == job_count
    return totals


def wait_for_rerun(tenant, job_id: str) -> dict:
    rerun = tenant.wait_for_job(tenant.wait_for_job(job_id)["superseded_by"])
    assert rerun["rerun_of"] == job_id
    return rerun


@pytest.fixture
def exit_stack():
    with ExitStack() as contexts:
        yield contexts


@pytest.fixture
def model(exit_stack):
    return exit_stack.enter_context(MockServer(handle_chat_completion))


@pytest.fixture
def service(exit_stack):
    """The server that `http` steps call."""
    return exit_stack.enter_context(MockServer(lambda _: (200, {})))


@pytest.fixture
def start_stack(exit_stack, tmp_path, model, service):
    """Starts a stack, and returns it with an operator's terminal that has a saved login and the configuration."""

    def start(job_types: str) -> tuple[Stack, Terminal]:
        config = (MODEL_CONFIG + job_types).replace("PROVIDER", model.url).replace("SERVICE", service.url)
        for name in ("stack", "operator"):
            (tmp_path / name).mkdir()
            (tmp_path / name / "jobspine.toml").write_text(config)
        stack = exit_stack.enter_context(Stack(tmp_path / "stack", "--allow-private-webhooks"))
        stack.admin.put("/secrets/OPENAI_API_KEY", json={"value": "old-key"}).raise_for_status()
        operator = Terminal(tmp_path / "operator")
        operator.save_login(stack)
        return stack, operator

    return start


def test_outage_recipe_reruns_each_failed_job_once(start_stack, model, tmp_path):
    diagnose, set_secret, rerun = extract_recipe("An outage")
    stack, operator = start_stack(OUTAGE_CONFIG)
    tenant = Tenant(stack, "acme", tmp_path)
    dates = {"2027-01-13": str(datetime.now(UTC).date() - timedelta(days=1))}
    unaffected_id = tenant.submit("summary", {"text": "before"})
    assert tenant.wait_for_job(unaffected_id)["status"] == "completed"

    def require_new_key(request):
        if request.headers["authorization"] == "Bearer new-key":
            return handle_chat_completion(request)
        return 401, {"error": {"message": "Incorrect API key"}}

    model.handler = require_new_key
    deferred_id = tenant.submit("report", {"text": "deferred"})
    failed_ids = {text: tenant.submit("summary", {"text": text}) for text in ("a", "b", "c")}
    for job_id in failed_ids.values():
        assert tenant.wait_for_job(job_id)["failure"]["code"] == "JOB_LLM_UNREACHABLE"

    assert re.search(r"mock-1 is down: .*401", run_block(operator, diagnose, expected_exit_code=1))
    run_block(operator, set_secret, stdin="new-key\n")
    wait_until(lambda: tenant.wait_for_job(deferred_id)["status"] == "completed", "the deferred job")
    run_block(operator, diagnose)

    run_block(operator, rerun, dates)
    for text, job_id in failed_ids.items():
        assert wait_for_rerun(tenant, job_id)["result"] == f"<{text}>"
    job_ids, request_count = tenant.list_job_ids(), len(model.requests)
    assert len(job_ids) == 8

    assert find_job_ids(run_block(operator, rerun, dates)) == set()
    config_path = operator.directory / "jobspine.toml"
    config_path.write_text(replace_required(config_path.read_text(), '"4s"', '"1h"'))
    operator.run_jobspine("apply")
    assert find_job_ids(run_block(operator, rerun, dates)) == set()
    assert (tenant.list_job_ids(), len(model.requests)) == (job_ids, request_count)
    totals = wait_for_usage(operator, 8)
    assert (totals["completed"], totals["failed"], totals["units"]) == (5, 3, 5)


def test_leaked_key_recipe_stops_deliveries_and_keeps_the_signature_requirement(start_stack, exit_stack, tmp_path):
    list_keys, revoke, review, clean_up, restore, set_limits = extract_recipe("A leaked key")
    stack, operator = start_stack(LEAKED_KEY_CONFIG)
    own_receiver, unrelated_receiver, foreign_receiver = (
        exit_stack.enter_context(MockServer(lambda _: (200, {}))) for _ in range(3)
    )

    def create_endpoint(tenant, receiver):
        return tenant.terminal.run_json("endpoints", "create", receiver.url, "--topic", "orders.paid")["endpoint_id"]

    def submit_job(tenant, order):
        output = tenant.terminal.run_jobspine("jobs", "submit", "slow", "-", stdin=json.dumps({"order": order})).stdout
        [job_id] = find_job_ids(output)
        return job_id

    # The tenant's other key is unsigned, so only the revoked key can make the replacement signed.
    other, leaked = Tenant(stack, "acme", tmp_path), Tenant(stack, "acme", tmp_path, signed=True)
    redirected_id, unrelated_id = create_endpoint(other, own_receiver), create_endpoint(other, unrelated_receiver)
    earlier_job_id = submit_job(leaked, 1)

    dates = {"2027-01-14T09:00:00Z": take_timestamp()}
    created_id = create_endpoint(leaked, foreign_receiver)
    leaked.terminal.run_jobspine("endpoints", "update", redirected_id, "--url", foreign_receiver.url)
    foreign_job_id, own_job_id, other_job_id = submit_job(leaked, 2), submit_job(leaked, 3), submit_job(other, 4)
    other.publish_event({"order": "diverted"})
    foreign_receiver.wait_for_request(1)

    assert leaked.key_id in run_block(operator, list_keys)
    output = run_block(operator, revoke, dates, KEY_ID=leaked.key_id)
    assert [endpoint_id in output for endpoint_id in (created_id, redirected_id, unrelated_id)] == [True, True, False]
    assert find_job_ids(output) == {foreign_job_id, own_job_id}
    for job_id in (foreign_job_id, own_job_id):
        assert other.wait_for_job(job_id)["failure"]["code"] == "JOB_STOPPED"
    for job_id in (earlier_job_id, other_job_id):
        assert other.api.get(f"/jobs/{job_id}").json()["status"] == "running"
    assert leaked.api.get("/jobs").json()["code"] == "GATE_AUTH"

    other.publish_event({"order": "missed"})
    assert json.loads(unrelated_receiver.wait_for_request(1).body) == {"order": "missed"}
    for endpoint_id in (created_id, redirected_id):
        wait_until(
            lambda path=f"/endpoints/{endpoint_id}/attempts": "X_WEBHOOK_ENDPOINT_DISABLED" in other.api.get(path).text,
            f"the missed event of {endpoint_id}",
        )

    new_key, adapter_secret = (
        re.search(rf"^{name} +(\S+)$", output, re.MULTILINE)[1] for name in ("key", "adapter_secret")
    )
    unsigned_response = stack.create_client(new_key, "/v1").post(f"/endpoints/{redirected_id}/enable")
    assert (unsigned_response.status_code, unsigned_response.json()["code"]) == (401, "GATE_SIGNATURE")

    wait_until(lambda: operator.run_json("rejects", "--tenant", "acme", "--code", "GATE_AUTH")["data"], "the reject")
    output = run_block(operator, review, dates, KEY_ID=leaked.key_id)
    assert find_job_ids(output) == {foreign_job_id, own_job_id}
    assert re.search(rf"GATE_AUTH +acme +{leaked.key_id}", output)
    assert re.search(rf"{created_id} +disabled .*{foreign_receiver.url}", output)

    output = run_block(operator, clean_up, JOB_ID=own_job_id, ENDPOINT_ID=created_id)
    assert other.wait_for_job(own_job_id)["superseded_by"] in output
    assert other.api.get(f"/endpoints/{created_id}").status_code == 404

    old_secret = other.api.get("/webhook-secret").json()["secret"]
    tenant_terminal = Terminal(
        tmp_path, JOBSPINE_URL=stack.url, JOBSPINE_KEY=new_key, JOBSPINE_ADAPTER_SECRET=adapter_secret
    )
    output = run_block(tenant_terminal, restore, dates, ENDPOINT_ID=redirected_id, RECEIVER_URL=own_receiver.url)
    endpoint_secret, notification_secret = re.findall(r"whsec_\S+", output)
    assert old_secret != notification_secret == other.api.get("/webhook-secret").json()["secret"]
    replayed = own_receiver.wait_for_request(0)
    assert Webhook(endpoint_secret).verify(replayed.body, replayed.headers) == {"order": "missed"}

    diverted_event_id = foreign_receiver.requests[0].headers["webhook-id"]
    assert diverted_event_id in tenant_terminal.run_jobspine("endpoints", "attempts", redirected_id).stdout
    tenant_terminal.run_jobspine("endpoints", "replay", redirected_id, "--event-id", diverted_event_id)
    assert json.loads(own_receiver.wait_for_request(1).body) == {"order": "diverted"}
    assert [json.loads(request.body) for request in foreign_receiver.requests] == [{"order": "diverted"}] * 2

    run_block(operator, set_limits)
    limits = stack.admin.get("/tenants/acme").json()
    assert (limits["rate_per_s"], limits["max_backlog"], Decimal(limits["monthly_budget_usd"])) == (20, 500, 200)


def test_bad_prompt_recipe_fixes_results_without_repeating_refunds_or_units(start_stack, service, tmp_path):
    show, apply, stop, rerun, list_failed = extract_recipe("A bad prompt")
    stack, operator = start_stack(BAD_PROMPT_CONFIG)
    tenant, config_path = Tenant(stack, "acme", tmp_path), operator.directory / "jobspine.toml"

    def submit_order(order, *, pause=False, quote=False):
        return tenant.submit("summary", {"order": order, "pause": pause, "quote": quote})

    def wait_for_gate():
        """Replaces the recipe's wait of 15 seconds: the gate publishes the title of the schema that it has loaded."""
        title = re.search(r'title = "(\w+)"', config_path.read_text())[1]
        client = stack.create_client(tenant.key, "")
        wait_until(lambda: title in client.get("/openapi.json").text, f"the gate to load {title}")

    def write_config(prompt, title):
        config = replace_required(good_config, "Good {{", prompt + " {{")
        config_path.write_text(replace_required(config, 'type = "object"', f'type = "object", title = "{title}"'))

    good_config, earlier_id = config_path.read_text(), submit_order(0)
    assert tenant.wait_for_job(earlier_id)["result"] == "<Good 0>"
    write_config("Bad", "FaultyRevision")
    operator.run_jobspine("apply")
    [faulty_apply] = operator.run_json("audit-log", "--limit", "1")["data"]
    assert faulty_apply["action"] == "apply_config"
    wait_for_gate()
    completed_id, paused_id, quoted_id = submit_order(1), submit_order(2, pause=True), submit_order(3, quote=True)
    assert [tenant.wait_for_job(job_id)["result"] for job_id in (completed_id, quoted_id)] == ["<Bad 1>", "<Bad 3>"]
    wait_until(
        lambda: "delay" in [attempt["step"] for attempt in stack.admin.get(f"/jobs/{paused_id}").json()["attempts"]],
        "the paused job's sleep step",
    )

    assert "Bad 1" in json.dumps(json.loads(run_block(operator, show, JOB_ID=completed_id))["attempts"])
    write_config("Good", "FixedRevision")
    assert "Applied" in run_block(operator, apply)
    wait_for_gate()
    dates = {"2027-01-14T09:00:00Z": faulty_apply["ts_utc"], "2027-01-14T11:00:00Z": take_timestamp()}
    later_id = submit_order(4)
    assert tenant.wait_for_job(later_id)["result"] == "<Good 4>"

    assert find_job_ids(run_block(operator, stop, dates)) == {paused_id}
    wait_until(lambda: not find_job_ids(run_block(operator, stop, dates)), "the stopped job to end")
    run_block(operator, rerun, dates)
    completed_rerun, paused_rerun, quoted_rerun = (
        wait_for_rerun(tenant, job_id) for job_id in (completed_id, paused_id, quoted_id)
    )
    assert (completed_rerun["result"], paused_rerun["result"]) == ("<Good 1>", "<Good 2>")
    assert quoted_rerun["failure"] == {"code": "JOB_STEP_FAILED", "step": "refund"}
    assert find_job_ids(run_block(operator, list_failed, dates)) == {quoted_rerun["job_id"]}
    assert "on_rerun" in operator.run_jobspine("jobs", "show", quoted_rerun["job_id"]).stdout

    assert find_job_ids(run_block(operator, rerun, dates)) == set()
    assert len(tenant.list_job_ids()) == 8
    assert sorted(json.loads(request.body)["order"] for request in service.requests) == [0, 1, 2, 3, 4]
    totals = wait_for_usage(operator, 8)
    assert (totals["units"], totals["calls"]) == (5 * 4, 8)
    job_ids = (completed_id, completed_rerun["job_id"], paused_rerun["job_id"])
    assert [operator.run_json("jobs", "show", job_id)["units"] for job_id in job_ids] == [4, 0, 4]


def test_month_end_recipe_itemises_units_that_sum_to_usage(start_stack, service, exit_stack, tmp_path):
    write_totals, itemise, export_costs = extract_recipe("Month end")
    stack, operator = start_stack(MONTH_END_CONFIG)
    tenant, other_tenant = Tenant(stack, "acme", tmp_path), Tenant(stack, "globex", tmp_path)
    boundaries = {"start": threading.Event(), "end": threading.Event()}
    for boundary in boundaries.values():
        exit_stack.callback(boundary.set)

    def respond_after_boundary(request):
        job_input = json.loads(request.body)
        if "ends_after" in job_input:
            boundaries[job_input["ends_after"]].wait()
        return job_input.get("status", 200), {}

    def run_job(owner, **job_input):
        return owner.wait_for_job(owner.submit("summary", job_input))["job_id"]

    def check_recipe(since, until, expected_units):
        dates = {"2027-01-01": since, "2027-02-01": until}
        run_block(operator, write_totals, dates)
        [totals] = [row for row in read_csv_rows(operator.directory / "january.csv") if row["tenant"] == "acme"]
        printed_sum = run_block(operator, itemise, dates).splitlines()[-1]
        invoice = read_csv_rows(operator.directory / "acme-invoice.csv")
        assert {row["job_id"]: row["units"] for row in invoice} == expected_units
        assert Decimal(printed_sum) == Decimal(totals["units"]) == sum(Decimal(row["units"] or 0) for row in invoice)
        assert len(invoice) == int(totals["jobs"])

        run_block(operator, export_costs, dates, JOB_ID=completed_id)
        cost_rows = read_csv_rows(operator.directory / "acme-costs.csv")
        assert sum(Decimal(row["cost_usd"]) for row in cost_rows) == Decimal(totals["cost_usd"]) > 0

    # The first billing period is a few seconds long, so that a job can span each of its boundaries.
    service.handler, first_day = respond_after_boundary, datetime.now(UTC).date()
    earlier_id = run_job(tenant, units=100)
    spanning_start_id = tenant.submit("summary", {"units": 7, "ends_after": "start"})
    period_start = take_timestamp()
    boundaries["start"].set()
    tenant.wait_for_job(spanning_start_id)
    completed_id, fractional_id = run_job(tenant, units=4), run_job(tenant, units=0.125)
    failed_id = run_job(tenant, units=50, status=400)
    run_job(other_tenant, units=9)
    operator.run_jobspine("jobs", "rerun", completed_id)
    rerun_id = wait_for_rerun(tenant, completed_id)["job_id"]
    spanning_end_id = tenant.submit("summary", {"units": 1000, "ends_after": "end"})
    period_end = take_timestamp()
    boundaries["end"].set()
    tenant.wait_for_job(spanning_end_id)
    wait_for_usage(operator, 7)

    period_units = {spanning_start_id: "7", completed_id: "4", fractional_id: "0.125", failed_id: "", rerun_id: "0"}
    check_recipe(period_start, period_end, period_units)
    all_units = period_units | {earlier_id: "100", spanning_end_id: "1000"}
    check_recipe(str(first_day), str(first_day + timedelta(days=31)), all_units)
    assert operator.run_json("ledger", "verify", completed_id)["rows"] == 1


def test_audit_log_commands_list_and_export_the_same_records(start_stack):
    [commands] = extract_recipe("The audit log")
    _, operator = start_stack(LEAKED_KEY_CONFIG)
    dates = {"2027-01-14": take_timestamp()}
    key_id = operator.run_json("keys", "create", "acme")["key_id"]
    operator.run_jobspine("keys", "revoke", key_id)

    output = run_block(operator, commands, dates)
    assert re.findall(rf"(\w+_key) .*key_id={key_id}", output) == ["revoke_key", "create_key"]
    exported = sorted(read_csv_rows(operator.directory / "audit.csv"), key=lambda row: row["ts_utc"], reverse=True)
    assert [row["action"] for row in exported] == ["create_export", "revoke_key", "create_key"]
    assert exported == operator.run_json("audit-log", "--since", dates["2027-01-14"])["data"]
