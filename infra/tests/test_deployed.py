"""End-to-end operator and tenant workflows on a deployed stack. Each function runs with its own IAM role."""

import base64
import csv
import hashlib
import hmac
import itertools
import json
import re
import time
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
import sam
from mock_server import GATEWAY_TOKEN, HELD_PROMPT, PROVIDER_KEY, UNFUNDED_MODEL, MockServer
from processes import wait_until
from stack import FUNCTIONS, STACK_NAME, Stack


@pytest.fixture
def receiver_url(stack: Stack, mock: MockServer) -> Iterator[str]:
    """A loopback URL that the gate accepts for an endpoint during one test."""
    variables = stack.get_variables("Gate")
    stack.set_variables("Gate", variables | {"JOBSPINE_ALLOW_PRIVATE_WEBHOOKS": "true"})
    yield f"{mock.url}/unused"
    stack.set_variables("Gate", variables)


@pytest.fixture
def nine_slot_workers(stack: Stack) -> Iterator[None]:
    """Nine is the fewest job slots with a reserve of two, of which one is for quiet tenants alone."""
    variables = stack.get_variables("Worker")
    stack.set_variables("Worker", variables | {"JOBSPINE_JOBS_PER_WORKER": "9"})
    yield
    stack.set_variables("Worker", variables)


def compute_signature(secret: str, headers: dict[str, str], body: bytes) -> str:
    """Returns the Standard Webhooks `webhook-signature` header."""
    signed_content = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    digest = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), signed_content, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def get_endpoint_statuses(stack: Stack, tenant: str) -> dict[str, str]:
    return {row["endpoint_id"]: row["status"] for row in stack.cli.list_rows("endpoints", "list", "--tenant", tenant)}


def list_audit_records(stack: Stack, tenant: str) -> list[Any]:
    return [record for record in stack.cli.list_rows("audit-log") if f"tenant={tenant}" in record["target"].split()]


def list_waits(stack: Stack, tenant: str, resource: str) -> list[Any]:
    waits = json.loads(stack.send_request("/admin/v1/overview", key=stack.get_admin_key())[1])["waits"]
    return [wait for wait in waits if (wait["tenant"], wait["resource"]) == (tenant, resource)]


def submit_held_jobs_to_one_shard(stack: Stack, tenant: str, key: str, job_count: int) -> list[str]:
    """Chooses idempotency keys whose jobs are all in shard 0 of 8, so that few jobs fill a page of the due index."""
    job_ids: list[str] = []
    body = {"job_type": "metered", "schema_version": "1", "input": {"text": f"{HELD_PROMPT} for {tenant}"}}
    idempotency_keys = map(str, itertools.count())
    while len(job_ids) < job_count:
        idempotency_key = next(idempotency_keys)
        job_id = "job_" + hashlib.sha256(f"api\n{tenant}\n{idempotency_key}".encode()).hexdigest()[:32]
        if hashlib.sha256(job_id.encode()).digest()[0] % 8 == 0:
            status, response = stack.send_request("/v1/jobs", body, key, {"idempotency-key": idempotency_key})
            assert (status, json.loads(response).get("job_id")) == (202, job_id), response
            job_ids.append(job_id)
    return job_ids


def export_rows(stack: Stack, source: str, *options: str) -> list[dict[str, str]]:
    path = stack.cli.working_directory / f"{source}-rows.csv"
    stack.cli("exports", "create", source, *options, "--output", path)
    return list(csv.DictReader(path.read_text().splitlines()))


def test_job_completes_with_verified_envelope_and_updates_usage(stack: Stack) -> None:
    stack.cli("tenants", "set", "acme", "--monthly-budget-usd", "100", "--max-backlog", "1000")
    job = stack.wait_for_end(stack.submit("shout", "hello"))
    assert job["result"] == "HELLO"
    assert json.loads(stack.verify(job))["tenant"] == "acme"
    ledger = stack.cli.run_json("ledger", "verify", job["job_id"])
    assert (ledger["chain"], ledger["rows"], float(ledger["cost_usd"])) == ("verified", 1, 0.00002)
    assert job["job_id"].encode() in stack.send_request("/v1/jobs")[1]
    wait_until(lambda: "0.00002" in stack.cli("usage", "--tenant", "acme", "--csv"), "the usage totals")


def test_sleeping_job_resumes_with_step_output_from_s3(stack: Stack) -> None:
    assert stack.wait_for_end(stack.submit("large", "x" * 500_000))["result"] == 500_000


def test_failed_job_has_error_details(stack: Stack) -> None:
    job = stack.wait_for_end(stack.submit("shout", "refuse"))
    assert job["failure"]["code"] == "JOB_STEP_FAILED"
    assert "the mock refuses" in str(stack.cli.run_json("jobs", "show", job["job_id"])["errors"])
    assert job["job_id"] in stack.cli("jobs", "list", "--status", "failed", "--json")


def test_doctor_passes(stack: Stack) -> None:
    """Precedes the out-of-credit test, whose model stays down and so fails the `queues` check."""
    checks = [row["check"] for row in stack.cli.list_rows("doctor")]
    assert checks == ["admin", "config", "gate", "worker", "export", "scheduler", "queues", "waits"]


def test_out_of_credit_model_uses_fallback_at_list_price(stack: Stack, mock: MockServer) -> None:
    job = stack.wait_for_end(stack.submit("fallback", "Greet me"))
    assert job["result"] == "Hello"
    assert mock.requested_models == [UNFUNDED_MODEL, "gpt-6-luna"]

    rejected, billed = stack.cli.list_rows("ledger", "show", job["job_id"])
    assert (rejected["model"], rejected["outcome"], float(rejected["cost_usd"])) == (UNFUNDED_MODEL, "error", 0)
    assert (billed["model"], billed["response_model"]) == ("gpt-6-luna", "gpt-6-luna-2026-12-01")
    assert (billed["input_tokens"], billed["cache_read_tokens"], billed["output_tokens"]) == (600, 400, 200)
    # The list's prices per million tokens are $0.10 for input, $0.01 for cache reads and $0.50 for output.
    assert (billed["outcome"], Decimal(billed["cost_usd"])) == ("ok", Decimal("0.000164"))
    assert billed["pricing_ref"].startswith("genai-prices-")
    assert stack.cli.run_json("ledger", "verify", job["job_id"])["chain"] == "verified"
    provenance = json.loads(stack.verify(job))["provenance"]
    assert provenance == {"models": ["gpt-6-luna"], "calls": 2, "ledger_head": billed["hash"]}

    detail = stack.cli("jobs", "show", job["job_id"], "--json")
    assert "out of credit" in detail and GATEWAY_TOKEN not in detail
    wait_until(
        lambda: any("_aws" in line and "ModelOutOfCredit" in line for line in stack.get_log_lines("Worker")),
        "the ModelOutOfCredit metric",
    )


def test_concurrent_jobs_share_model_quota_and_stay_within_monthly_budget(stack: Stack, mock: MockServer) -> None:
    """A call reserves $0.01 and costs $0.005, so two fit the budget at once, and four in total."""
    key, prompt = stack.cli.run_json("keys", "create", "budgeted")["key"], f"{HELD_PROMPT} for the budget"
    stack.cli("tenants", "set", "budgeted", "--monthly-budget-usd", "0.027")

    def scan_ops_table() -> list[Any]:
        return stack.dynamodb.scan(TableName=f"{STACK_NAME}-ops")["Items"]

    with mock.hold_calls():
        job_ids = [stack.submit("metered", prompt, key) for _ in range(8)]
        wait_until(lambda: mock.prompts.count(prompt) >= 2, "two concurrent calls")
        # Each overview makes dozens of queries, which is too many to poll MiniStack with.
        wait_until(lambda: "monthly_budget" in str(scan_ops_table()), "a worker to report its waits")
        assert list_waits(stack, "budgeted", "monthly_budget")
        assert mock.prompts.count(prompt) == 2
    jobs = [stack.wait_for_end(job_id, key) for job_id in job_ids]
    assert [job["failure"]["code"] for job in jobs if job["status"] == "failed"] == ["JOB_BUDGET_EXHAUSTED"] * 4
    assert mock.prompts.count(prompt) == 4
    cost_rows = [row for job_id in job_ids for row in stack.cli.list_rows("ledger", "show", job_id)]
    assert sum(Decimal(row["cost_usd"]) for row in cost_rows) == Decimal("0.02")

    # The $0.007 that is left is less than any call's maximum cost.
    body = {"job_type": "tick", "schema_version": "1", "input": {}}
    wait_until(lambda: stack.send_request("/v1/jobs", body, key)[0] == 429, "the gate to reject the tenant's jobs")
    assert sum(item["pk"]["S"].startswith("quota#") for item in scan_ops_table()) == 1


@pytest.mark.usefixtures("nine_slot_workers")
def test_quiet_tenant_overtakes_backlog_of_several_tenants(stack: Stack, mock: MockServer) -> None:
    """Two full pages of 16 waiting jobs in one shard make each scan read the by_time index too.

    A denied scan is only logged, which this module's last test detects.
    """
    keys = {tenant: stack.cli.run_json("keys", "create", tenant)["key"] for tenant in ("busy-a", "busy-b", "quiet")}
    with mock.hold_calls():
        # The first tenant also fills the general slots of both containers.
        backlogs = {
            tenant: submit_held_jobs_to_one_shard(stack, tenant, keys[tenant], job_count)
            for tenant, job_count in (("busy-a", 38), ("busy-b", 20))
        }
        wait_until(lambda: all(list_waits(stack, tenant, "job_slot") for tenant in backlogs), "both tenants' waits")
        # The second job is found by a scan that starts after the backlog is complete.
        for _ in range(2):
            assert stack.wait_for_end(stack.submit("tick", "", keys["quiet"]), keys["quiet"])["result"] == "tock"
        assert mock.prompts.count(f"{HELD_PROMPT} for busy-a") <= 22
        # Without --tenant, the admin function finds the tenants that have unfinished jobs.
        stack.cli("jobs", "stop", "--job-type", "metered")
    for tenant, job_ids in backlogs.items():
        assert stack.wait_for_end(job_ids[-1], keys[tenant])["failure"]["code"] == "JOB_STOPPED"
        for job_id in job_ids:
            stack.wait_for_end(job_id, keys[tenant])


def test_rejected_request_is_logged(stack: Stack) -> None:
    assert stack.send_request("/v1/jobs", {"job_type": "shout", "schema_version": "1", "input": {}})[0] == 400
    assert stack.send_request("/v1/jobs", key="wrong")[0] == 401
    wait_until(lambda: "GATE_STRUCTURE" in stack.cli("rejects", "--json"), "the ops log")


def test_stop_and_rerun(stack: Stack, mock: MockServer) -> None:
    job_id = stack.submit("nap", "before the nap")
    wait_until(lambda: stack.cli.list_rows("ledger", "show", job_id), "the first step")
    stack.cli("jobs", "stop", "--tenant", "acme", "--job-type", "nap")
    assert stack.wait_for_end(job_id)["failure"]["code"] == "JOB_STOPPED"

    config = stack.cli.working_directory / "jobspine.toml"
    config.write_text(config.read_text().replace('sleep = "1h"', "value = \"'awake'\""))
    stack.cli("apply")
    (rerun,) = set(re.findall(r"job_[0-9a-f]{32}", stack.cli("jobs", "rerun", job_id, "--json"))) - {job_id}
    assert stack.wait_for_end(rerun)["result"] == "awake"
    assert mock.prompts.count("before the nap") == 1


def test_rerun_supersedes_job_counts_units_once_and_reuses_http_response(stack: Stack, mock: MockServer) -> None:
    key = stack.cli.run_json("keys", "create", "rerun")["key"]
    first = stack.wait_for_end(stack.submit("ticket", "abc", key), key)
    first_id = first["job_id"]
    assert first["result"] == {"ticket": 1}

    def rerun_first_job() -> set[str]:
        return set(re.findall(r"job_[0-9a-f]{32}", stack.cli("jobs", "rerun", first_id, "--json"))) - {first_id}

    (rerun_id,) = rerun_first_job()
    rerun = stack.wait_for_end(rerun_id, key)
    assert rerun["result"] == first["result"]
    assert mock.ticket_keys == [f"{first_id}:open"]
    assert json.loads(stack.verify(rerun))["rerun_of"] == first_id
    assert stack.wait_for_end(first_id, key)["superseded_by"] == rerun_id

    assert rerun_first_job() == {rerun_id}
    selection = {"tenant": "rerun", "status": "completed"}
    status, response = stack.send_request("/admin/v1/jobs/rerun", selection, stack.get_admin_key())
    assert status == 200, response
    repeated = json.loads(response)
    assert (repeated["matched"], repeated["already_rerun"]) == (0, 2)
    assert [(job["job_id"], "skipped" in job) for job in repeated["jobs"]] == [(rerun_id, True)]
    jobs = stack.cli.list_rows("jobs", "list", "--tenant", "rerun")
    assert {job["job_id"]: job["units"] for job in jobs} == {first_id: 3, rerun_id: 0}
    exported = export_rows(stack, "jobs", "--tenant", "rerun")
    assert [float(row["units"]) for row in exported if row["job_type"] == "ticket"] == [3, 0]

    def get_usage_with_both_runs() -> dict[str, str] | None:
        rows = csv.DictReader(stack.cli("usage", "--tenant", "rerun", "--group-by", "job_type", "--csv").splitlines())
        return next((row for row in rows if row["job_type"] == "ticket" and row["completed"] == "2"), None)

    assert float(wait_until(get_usage_with_both_runs, "the usage totals")["units"]) == 3


def test_job_is_found_by_idempotency_key(stack: Stack) -> None:
    body = {"job_type": "tick", "schema_version": "1", "input": {}}
    status, response = stack.send_request("/v1/jobs", body, extra_headers={"idempotency-key": "order-1"})
    assert status == 202
    for key, expected in (("order-1", [json.loads(response)["job_id"]]), ("order-2", [])):
        tenant_rows = json.loads(stack.send_request(f"/v1/jobs?idempotency_key={key}")[1])["data"]
        operator_rows = stack.cli.list_rows("jobs", "list", "--idempotency-key", key, "--tenant", "acme")
        assert [row["job_id"] for row in tenant_rows] == [row["job_id"] for row in operator_rows] == expected


def test_export_from_index_requires_projected_columns(stack: Stack) -> None:
    stack.dynamodb.create_table(
        TableName="invoices",
        BillingMode="PAY_PER_REQUEST",
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[
            {"AttributeName": "id", "AttributeType": "N"},
            {"AttributeName": "org_id", "AttributeType": "S"},
        ],
        GlobalSecondaryIndexes=[
            {
                "IndexName": "by_org",
                "KeySchema": [{"AttributeName": "org_id", "KeyType": "HASH"}],
                "Projection": {"ProjectionType": "KEYS_ONLY"},
            }
        ],
    )
    stack.dynamodb.put_item(TableName="invoices", Item={"id": {"N": "1"}, "org_id": {"S": "acme"}, "total": {"N": "5"}})
    assert export_rows(stack, "invoice_ids") == [{"id": "1"}]

    job_id = stack.cli.run_json("exports", "create", "invoice_totals")["job_id"]
    assert stack.wait_for_end(job_id)["status"] == "failed"
    assert "the column `total` is not projected" in str(stack.cli.run_json("jobs", "show", job_id)["errors"])


def test_export_continues_beyond_sixteen_invocations(stack: Stack) -> None:
    stack.dynamodb.create_table(
        TableName="orders",
        BillingMode="PAY_PER_REQUEST",
        KeySchema=[{"AttributeName": "org_id", "KeyType": "HASH"}, {"AttributeName": "id", "KeyType": "RANGE"}],
        AttributeDefinitions=[
            {"AttributeName": "org_id", "AttributeType": "S"},
            {"AttributeName": "id", "AttributeType": "N"},
        ],
    )
    for tenant, number in [("other", 7), *(("acme", number) for number in range(80))]:
        item: Any = {"org_id": {"S": tenant}, "id": {"N": str(number)}, "total": {"N": f"{number}.5"}}
        stack.dynamodb.put_item(TableName="orders", Item=item)

    export = stack.cli.run_json("exports", "create", "orders", "--batch", "2", "--rate", "1", "--output", "orders.csv")
    expected = ["id,total", *(f"{number},{number}.5" for number in range(80))]
    assert (stack.cli.working_directory / "orders.csv").read_text().splitlines() == expected
    assert stack.send_request(f"/v1/exports/{export['job_id']}/parts/0") == (200, b"id,total\n0,0.5\n1,1.5\n")
    row = stack.dynamodb.get_item(TableName=f"{STACK_NAME}-jobs", Key={"job_id": {"S": export["job_id"]}})["Item"]
    assert int(row["epoch"]["N"]) > 16


def test_webhooks(stack: Stack, mock: MockServer) -> None:
    assert stack.send_request("/v1/endpoints", {"url": f"{mock.url}/up", "topics": ["*"]})[0] == 400
    # The receiver is on loopback, so the rest of the test disables the private-address check asserted above.
    for function in ("Gate", "Webhook"):
        stack.set_variables(function, stack.get_variables(function) | {"JOBSPINE_ALLOW_PRIVATE_WEBHOOKS": "true"})
    healthy_endpoint, failing_endpoint = (
        stack.cli.run_json("endpoints", "create", f"{mock.url}/{path}") for path in ("up", "down")
    )
    job_id = stack.submit("shout", "ring", webhook_url=f"{mock.url}/notice")
    wait_until(lambda: {path for path, _, _ in mock.webhooks} == {"/up", "/down", "/notice"}, "three deliveries")

    headers, body = next((headers, body) for path, headers, body in mock.webhooks if path == "/up")
    assert headers["webhook-signature"] == compute_signature(healthy_endpoint["secret"], headers, body)
    assert json.loads(body) == {"job_id": job_id, "status": "completed"}
    wait_until(
        lambda: len(stack.cli.list_rows("endpoints", "attempts", failing_endpoint["endpoint_id"])) > 1, "a retry"
    )

    stack.cli("endpoints", "delete", failing_endpoint["endpoint_id"])
    stack.cli("endpoints", "rotate-secret", healthy_endpoint["endpoint_id"])
    stack.cli("endpoints", "replay", healthy_endpoint["endpoint_id"], "--event-id", headers["webhook-id"])
    stack.cli("endpoints", "test", healthy_endpoint["endpoint_id"])
    stack.cli("events", "publish", "acme", "order.paid", "-", stdin="{}")
    wait_until(lambda: sum(path == "/up" for path, _, _ in mock.webhooks) >= 4, "a replay, a test and an event")


def test_revoking_key_disables_its_endpoints(stack: Stack, receiver_url: str) -> None:
    keys = [stack.cli.run_json("keys", "create", "revocation") for _ in range(2)]
    revoked_cli, active_cli = (stack.cli.with_variables(JOBSPINE_KEY=key["key"]) for key in keys)
    created, changed, unrelated = (
        cli.run_json("endpoints", "create", receiver_url)["endpoint_id"]
        for cli in (revoked_cli, active_cli, active_cli)
    )
    revoked_cli("endpoints", "update", changed, "--url", f"{receiver_url}/changed")

    output = stack.cli("keys", "revoke", keys[0]["key_id"])
    assert created in output and changed in output and unrelated not in output
    assert stack.send_request(f"/v1/endpoints/{created}/enable", {}, keys[0]["key"])[0] == 401
    assert get_endpoint_statuses(stack, "revocation") == {
        created: "disabled",
        changed: "disabled",
        unrelated: "enabled",
    }
    active_cli("endpoints", "enable", created)
    assert get_endpoint_statuses(stack, "revocation")[created] == "enabled"


def test_operator_disables_and_deletes_endpoint(stack: Stack, receiver_url: str) -> None:
    tenant_cli = stack.cli.with_variables(JOBSPINE_KEY=stack.cli.run_json("keys", "create", "removal")["key"])
    endpoint_id = tenant_cli.run_json("endpoints", "create", receiver_url)["endpoint_id"]
    stack.cli("endpoints", "disable", endpoint_id, "--tenant", "removal")
    assert get_endpoint_statuses(stack, "removal") == {endpoint_id: "disabled"}
    stack.cli("endpoints", "delete", endpoint_id, "--tenant", "removal")
    assert get_endpoint_statuses(stack, "removal") == {}
    actions = [record["action"] for record in list_audit_records(stack, "removal")]
    assert actions == ["delete_endpoint", "disable_endpoint", "create_key"]


def test_endpoint_counter_follows_changes_and_enforces_limit(stack: Stack, receiver_url: str) -> None:
    key = stack.cli.run_json("keys", "create", "counted")["key"]
    tenant_cli = stack.cli.with_variables(JOBSPINE_KEY=key)
    counter: Any = {
        "TableName": f"{STACK_NAME}-webhooks",
        "Key": {"pk": {"S": "endpoint-count#counted"}, "sk": {"S": "-"}},
    }

    def get_endpoint_count() -> int:
        return int(stack.dynamodb.get_item(**counter)["Item"]["endpoint_count"]["N"])

    first, second = (tenant_cli.run_json("endpoints", "create", receiver_url)["endpoint_id"] for _ in range(2))
    assert get_endpoint_count() == 2
    tenant_cli("endpoints", "delete", first)
    assert get_endpoint_count() == 1
    stack.cli("endpoints", "delete", second, "--tenant", "counted")
    assert (get_endpoint_count(), get_endpoint_statuses(stack, "counted")) == (0, {})

    # A full counter is trusted while inserts can be in flight, and is recounted after that.
    for changed_at, expected in (("2999-01-01T00:00:00.000Z", (409, 1000)), ("2020-01-01T00:00:00.000Z", (201, 1))):
        stack.dynamodb.update_item(
            **counter,
            UpdateExpression="SET endpoint_count = :count, changed_at = :time",
            ExpressionAttributeValues={":count": {"N": "1000"}, ":time": {"S": changed_at}},
        )
        status, _ = stack.send_request("/v1/endpoints", {"url": receiver_url, "topics": ["*"]}, key)
        assert (status, get_endpoint_count()) == expected


def test_signed_key_must_sign_endpoint_requests(stack: Stack, receiver_url: str) -> None:
    key = stack.cli.run_json("keys", "create", "signed", "--signed")
    body = {"url": receiver_url, "topics": ["*"]}
    headers = {"webhook-id": "message-1", "webhook-timestamp": str(int(time.time()))}
    headers["webhook-signature"] = compute_signature(key["adapter_secret"], headers, json.dumps(body).encode())

    status, response = stack.send_request("/v1/endpoints", body, key["key"])
    assert status == 401 and b"GATE_SIGNATURE" in response
    status, response = stack.send_request("/v1/endpoints", body, key["key"], headers)
    assert status == 201, response
    endpoint_id = json.loads(response)["endpoint_id"]
    # The signature is valid for this body, but its webhook-id is bound to the first path.
    status, response = stack.send_request(f"/v1/endpoints/{endpoint_id}/enable", body, key["key"], headers)
    assert status == 401 and b"GATE_SIGNATURE" in response

    signing_cli = stack.cli.with_variables(JOBSPINE_KEY=key["key"], JOBSPINE_ADAPTER_SECRET=key["adapter_secret"])
    signing_cli("endpoints", "delete", endpoint_id)
    assert get_endpoint_statuses(stack, "signed") == {}


def test_audit_log_records_source_address_and_is_exported(stack: Stack) -> None:
    key = stack.cli.run_json("keys", "create", "audited")
    stack.cli("tenants", "set", "audited", "--max-backlog", "10")
    stack.cli("keys", "revoke", key["key_id"])
    records = list_audit_records(stack, "audited")
    assert [record["action"] for record in records] == ["revoke_key", "set_tenant", "create_key"]
    assert set(records[0]["target"].split()) == {"tenant=audited", f"key_id={key['key_id']}"}
    assert {record["source_ip"] for record in records} == {"127.0.0.1"}

    exported = export_rows(stack, "audit_log", "--no-tenant")
    assert list(exported[0]) == ["ts_utc", "action", "target", "source_ip"]
    assert [row for row in exported if "tenant=audited" in row["target"].split()] == records[::-1]
    assert {"set_secret", "apply_config"} <= {row["action"] for row in exported}
    assert PROVIDER_KEY not in str(exported) and key["key"] not in str(exported)


@pytest.mark.parametrize("source", ["jobs", "webhook_attempts", "ledger", "rejects"])
def test_each_built_in_source_can_be_exported(stack: Stack, source: str) -> None:
    assert stack.cli.run_json("exports", "create", source, "--tenant", "acme", "--output", f"{source}.csv")["rows"] > 0


def test_console_is_served(stack: Stack) -> None:
    status, page = stack.send_request("/admin")
    assert status == 200 and b"<html" in page
    assets = re.findall(r'"(/admin/assets/[^"]+)"', page.decode())
    assert assets and all(stack.send_request(asset)[0] == 200 for asset in assets)


def test_old_envelopes_verify_until_their_key_is_revoked(stack: Stack) -> None:
    def get_key_id(job: Any) -> str:
        return str(json.loads(base64.urlsafe_b64decode(job["envelope"]["protected"] + "=="))["kid"])

    def get_job_signed_with_new_key() -> Any:
        job = stack.wait_for_end(stack.submit("tick", ""))
        return job if get_key_id(job) != get_key_id(old) else None

    def is_revoked() -> bool:
        return get_key_id(old).encode() not in stack.send_request("/.well-known/jwks.json")[1]

    old = stack.wait_for_end(stack.submit("tick", ""))
    stack.cli("secrets", "rotate-signing-key")
    new = wait_until(get_job_signed_with_new_key, "the new key")
    stack.verify(old)
    stack.verify(new)
    # Revocation is rejected while a worker might still sign with the key.
    wait_until(lambda: stack.cli.succeeds("secrets", "revoke-signing-key", get_key_id(old)), "the revocation")
    wait_until(is_revoked, "the key set")
    stack.verify(old, expected_exit_code=1)
    stack.verify(new)


def test_admin_key_can_be_rotated(stack: Stack) -> None:
    old = stack.get_admin_key()
    assert stack.send_request("/admin/v1/tenants", key=old)[0] == 200
    stack.cli("secrets", "rotate-admin-key")
    wait_until(lambda: stack.send_request("/admin/v1/tenants", key=old)[0] == 401, "the old key to be rejected")
    wait_until(lambda: stack.cli.succeeds("tenants", "list"), "the saved login")
    stack.cli("login", "--stack", STACK_NAME, "--url", stack.url)
    wait_until(lambda: stack.cli.succeeds("tenants", "list"), "a new login")


def test_schedule_submits_job(stack: Stack) -> None:
    wait_until(
        lambda: stack.cli.list_rows("jobs", "list", "--tenant", "clock", "--status", "completed"),
        "a scheduled job",
        150,
    )


def test_stack_update_deploys_custom_rust_handlers(
    stack: Stack, binaries: Path, tmp_path: Path, pytestconfig: pytest.Config
) -> None:
    job_before_update = stack.wait_for_end(stack.submit("tick", ""))
    prebuilt = None if pytestconfig.getoption("--compile-example") else binaries
    stack.deploy(sam.build_template(sam.write_rust_jobs_template(tmp_path), tmp_path, prebuilt), export_seconds=900)
    job = stack.wait_for_end(stack.submit("answer", "two words"))
    assert job["result"] == {"words": 2, "text": "TWO WORDS"}
    stack.verify(job)
    stack.verify(job_before_update)


def test_purge_deletes_export_parts(stack: Stack) -> None:
    def count_parts() -> int:
        listing = stack.s3.list_objects_v2(Bucket=stack.bucket, Prefix="default/exports/purged/")
        return sum("/part-" in stored["Key"] for stored in listing.get("Contents", []))

    stack.cli("exports", "create", "jobs", "--tenant", "purged", "--output", "purged.csv")
    assert count_parts() == 1
    # The next scheduler tick after `apply` submits this hour's only purge, so the export must be 1 s old by then.
    time.sleep(1)
    with (stack.cli.working_directory / "jobspine.toml").open("a") as config:
        config.write('[retention]\nexport_parts = "1s"\n')
    stack.cli("apply")
    wait_until(lambda: count_parts() == 0, "the purge", 180)


def test_logs_contain_job_id_and_no_access_denial_or_secret(stack: Stack) -> None:
    job_id = stack.wait_for_end(stack.submit("shout", "for the log"))["job_id"]
    lines = wait_until(
        lambda: [line for line in stack.get_log_lines("Worker") if job_id in str(line)], "the worker's log"
    )
    assert all("acme" in str(line) for line in lines)
    wait_until(
        lambda: any("_aws" in line and "JobsCompleted" in line for line in stack.get_log_lines("Worker")), "metrics"
    )

    stored = [stack.secrets.get_secret_value(SecretId=f"jobspine/{STACK_NAME}/{name}") for name in ("signing", "data")]
    secrets = [
        PROVIDER_KEY,
        GATEWAY_TOKEN,
        stack.cli.env["JOBSPINE_KEY"],
        *(secret["SecretString"] for secret in stored),
    ]
    for function in FUNCTIONS:
        lines = stack.get_log_lines(function)
        # Some failures are only logged, so a missing grant could pass every other test.
        assert [line for line in lines if line.get("level") == "ERROR" or "AccessDenied" in str(line)] == []
        assert not any(secret in str([lines, stack.get_variables(function)]) for secret in secrets)
