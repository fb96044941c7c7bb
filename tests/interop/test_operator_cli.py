"""End-to-end tests of the CLI's confirmation prompt, reruns, keys, endpoint control and audit log."""

import csv
import json
import re

import pytest
from harness import EXTRACTED, Stack, Tenant, Terminal, replace_required, wait_until

SCHEMA_VIOLATION_CONFIG = """
[job_types.extraction]
schemas.1 = { type = "object" }
retry.attempts = 1

[[job_types.extraction.steps]]
name = "extract"
model = "mock"
prompt = "Extract the order."
output_schema = { type = "object", properties.quantity.type = "string" }
"""


@pytest.fixture
def changed_project(project, config):
    """A running stack, and a terminal in another directory with a saved login and a changed configuration."""
    terminal = Terminal(project.directory / "checkout")
    terminal.directory.mkdir()
    (terminal.directory / "jobspine.toml").write_text(replace_required(config, "max_tokens = 100", "max_tokens = 123"))
    with Stack(project.directory) as stack:
        terminal.save_login(stack)
        yield stack, terminal


def is_config_applied(terminal) -> bool:
    return terminal.run_json("apply", "--diff")["changes"] == []


def rerun_jobs(tenant, *arguments) -> list[dict]:
    return tenant.operator.run_json("jobs", "rerun", *arguments)["data"]


def test_apply_with_saved_login_shows_stack_and_diff_before_confirmation(changed_project):
    stack, terminal = changed_project
    before_prompt, after_prompt = terminal.run_interactively("apply", typed_text="y\n").split("[y/N]")
    assert stack.url in before_prompt
    assert "100 -> 123" in before_prompt
    assert "Applied" in after_prompt
    assert is_config_applied(terminal)


@pytest.mark.parametrize("typed_text", ["n\n", "\n", "\x04"], ids=["no", "default", "end_of_file"])
def test_declined_apply_changes_nothing(changed_project, typed_text):
    _, terminal = changed_project
    audit_log = terminal.run_json("audit-log")
    assert "[y/N]" in terminal.run_interactively("apply", typed_text=typed_text, expected_exit_code=1)
    assert not is_config_applied(terminal)
    assert terminal.run_json("audit-log") == audit_log


def test_apply_with_yes_option_does_not_prompt(changed_project):
    stack, terminal = changed_project
    output = terminal.run_interactively("apply", "--yes", typed_text="n\n")
    assert stack.url in output
    assert "[y/N]" not in output
    assert is_config_applied(terminal)


def test_apply_without_terminal_names_stack_and_does_not_prompt(changed_project):
    stack, terminal = changed_project
    result = terminal.run_jobspine("apply", stdin="n\n")
    assert stack.url in result.stdout + result.stderr
    assert "[y/N]" not in result.stdout + result.stderr
    assert is_config_applied(terminal)


@pytest.mark.parametrize("stack_source", ["url_variable", "running_dev"])
def test_apply_does_not_prompt_unless_it_uses_the_saved_login(changed_project, project, stack_source):
    stack, terminal = changed_project
    project.save_login(stack)
    if stack_source == "url_variable":
        terminal.env["JOBSPINE_URL"] = stack.url
    caller = terminal if stack_source == "url_variable" else project
    assert "[y/N]" not in caller.run_interactively("apply", terminal.directory / "jobspine.toml", typed_text="n\n")
    assert is_config_applied(terminal)


def test_change_in_directory_of_stopped_dev_requires_confirmation(tenant, project):
    def get_rate_limit():
        return tenant.stack.admin.get(f"/tenants/{tenant.name}").json()["rate_per_s"]

    with Stack(project.directory):
        project.save_login(tenant.stack)
    command = ("tenants", "set", tenant.name, "--rate-per-s", "7")
    assert tenant.stack.url in project.run_interactively(*command, typed_text="n\n", expected_exit_code=1)
    assert get_rate_limit() == 100
    assert "[y/N]" not in project.run_interactively("tenants", "list", typed_text="")
    assert "[y/N]" in project.run_interactively(*command, typed_text="y\n")
    assert get_rate_limit() == 7


def test_jobs_show_reports_schema_violation_as_rejected(project, config):
    (project.directory / "jobspine.toml").write_text(config + SCHEMA_VIOLATION_CONFIG)
    with Stack(project.directory) as stack:
        tenant = Tenant(stack, "acme", project.directory)
        job = tenant.wait_for_job(tenant.submit("extraction", {}))
        assert job["failure"] == {"code": "JOB_STEP_RETRY_EXHAUSTED", "step": "extract"}
        [attempt] = project.run_json("jobs", "show", job["job_id"])["attempts"]
        assert attempt["state"] == "rejected"
        assert "/quantity" in attempt["error"]
        assert EXTRACTED["customer"] in json.dumps(attempt["output"])
        output = project.run_jobspine("jobs", "show", job["job_id"]).stdout
        assert re.search(r"^extract +\d +rejected .*/quantity", output, re.MULTILINE)


def test_jobs_show_and_export_include_units_and_rerun_links(tenant):
    job_id = tenant.wait_for_job(tenant.submit("generation", {"prompt": "Hello"}))["job_id"]
    [rerun] = rerun_jobs(tenant, job_id)
    rerun_job = tenant.terminal.run_json("jobs", "wait", rerun["job_id"])
    jwks_url = f"{tenant.stack.url}/.well-known/jwks.json"
    claims = tenant.terminal.run_jobspine("verify", "-", "--jwks", jwks_url, stdin=json.dumps(rerun_job)).stdout
    assert json.loads(claims)["rerun_of"] == job_id

    assert re.search(r"^units +2$", tenant.operator.run_jobspine("jobs", "show", job_id).stdout, re.MULTILINE)
    for terminal in (tenant.operator, tenant.terminal):
        assert re.search(rf"superseded_by +{rerun['job_id']}", terminal.run_jobspine("jobs", "show", job_id).stdout)
    tenant.operator.run_jobspine("exports", "create", "jobs", "--tenant", tenant.name, "-o", "jobs.csv")
    with (tenant.operator.directory / "jobs.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[-1] == "units"
    assert {row[0]: row[-1] for row in rows} == {job_id: "2", rerun["job_id"]: "0"}


def test_rerun_by_filter_repeats_only_with_a_new_idempotency_key(tenant):
    job_id = tenant.wait_for_job(tenant.submit("echo", {}))["job_id"]
    for key_arguments in ([], ["--idempotency-key", "second"], ["--idempotency-key", "third"]):
        [rerun] = rerun_jobs(tenant, "--tenant", tenant.name, *key_arguments)
        assert rerun["rerun_of"] == job_id
        job_id = tenant.wait_for_job(rerun["job_id"])["job_id"]
        assert rerun_jobs(tenant, "--tenant", tenant.name, *key_arguments) == []
    assert len(tenant.list_job_ids()) == 4


def test_rerun_by_id_is_idempotent_and_skipped_while_latest_run_is_unfinished(tenant):
    job_id = tenant.submit("slow", {})
    tenant.operator.run_jobspine("jobs", "stop", job_id)
    tenant.wait_for_job(job_id)
    [rerun] = rerun_jobs(tenant, job_id)
    assert [job["job_id"] for job in rerun_jobs(tenant, job_id)] == [rerun["job_id"]]
    [skipped_job] = rerun_jobs(tenant, job_id, "--idempotency-key", "second")
    assert skipped_job["skipped"]
    assert len(tenant.list_job_ids()) == 2


def test_jobs_list_finds_a_job_by_idempotency_key(tenant, new_tenant):
    def find_job_ids(terminal, key, *arguments):
        jobs = terminal.run_json("jobs", "list", "--idempotency-key", key, *arguments)["data"]
        return [job["job_id"] for job in jobs]

    body, key = {"job_type": "echo", "schema_version": "1", "input": {}}, "order 7&8/9"
    job_id = tenant.api.post("/jobs", json=body, headers={"Idempotency-Key": key}).json()["job_id"]
    operator_response = tenant.stack.admin.post(
        f"/tenants/{tenant.name}/jobs", json=body, headers={"Idempotency-Key": "manual"}
    )
    assert find_job_ids(tenant.terminal, key) == [job_id]
    assert find_job_ids(tenant.terminal, "unused") == []
    assert find_job_ids(new_tenant().terminal, key) == []
    assert find_job_ids(tenant.operator, key, "--tenant", tenant.name) == [job_id]
    assert find_job_ids(tenant.operator, "manual", "--tenant", tenant.name) == [operator_response.json()["job_id"]]

    del tenant.operator.env["JOBSPINE_KEY"]
    result = tenant.operator.run_jobspine("jobs", "list", "--idempotency-key", key, expected_exit_code=2)
    assert "tenant" in result.stderr


@pytest.mark.parametrize(
    ("has_signed_key", "options", "expected_signed"),
    [(False, [], False), (True, [], True), (False, ["--signed"], True), (True, ["--unsigned"], False)],
)
def test_keys_create_inherits_signing_unless_overridden(new_tenant, has_signed_key, options, expected_signed):
    tenant = new_tenant(signed=has_signed_key)
    key = tenant.operator.run_json("keys", "create", tenant.name, *options)
    assert (key["signed"], "adapter_secret" in key) == (expected_signed, expected_signed)


def test_keys_create_rejects_conflicting_options(tenant):
    result = tenant.operator.run_jobspine("keys", "create", tenant.name, "--signed", "--unsigned", expected_exit_code=2)
    assert "cannot be used with" in result.stderr


def test_keys_revoke_lists_disabled_endpoints_as_json(tenant, receiver):
    endpoint_id = tenant.create_endpoint(receiver.url)["endpoint_id"]
    unused_key_id = tenant.operator.run_json("keys", "create", tenant.name)["key_id"]
    assert endpoint_id not in tenant.operator.run_jobspine("keys", "revoke", unused_key_id).stdout
    [endpoint] = tenant.operator.run_json("keys", "revoke", tenant.key_id)["disabled_endpoints"]
    assert (endpoint["endpoint_id"], endpoint["status"]) == (endpoint_id, "disabled")
    result = tenant.terminal.run_jobspine("endpoints", "enable", endpoint_id, expected_exit_code=3)
    assert "GATE_AUTH" in result.stderr


def test_endpoints_commands_of_a_signed_key_require_the_adapter_secret(new_tenant, receiver):
    tenant = new_tenant(signed=True)
    unsigned_terminal = Terminal(tenant.terminal.directory, JOBSPINE_URL=tenant.stack.url, JOBSPINE_KEY=tenant.key)

    def run_with_and_without_secret(*arguments):
        endpoints = unsigned_terminal.run_json("endpoints", "list")
        assert "GATE_SIGNATURE" in unsigned_terminal.run_jobspine("endpoints", *arguments, expected_exit_code=3).stderr
        assert unsigned_terminal.run_json("endpoints", "list") == endpoints
        return tenant.terminal.run_json("endpoints", *arguments)

    endpoint = run_with_and_without_secret("create", receiver.url)
    endpoint_id = endpoint["endpoint_id"]
    assert run_with_and_without_secret("update", endpoint_id, "--topic", "orders.paid")["topics"] == ["orders.paid"]
    secrets = {run_with_and_without_secret("rotate-secret", endpoint_id)["secret"] for _ in range(2)}
    assert len(secrets | {endpoint["secret"]}) == 3
    assert run_with_and_without_secret("rotate-secret") == unsigned_terminal.run_json("endpoints", "secret")
    run_with_and_without_secret("enable", endpoint_id)
    event_id = run_with_and_without_secret("test", endpoint_id)["event_id"]
    wait_until(lambda: unsigned_terminal.run_json("endpoints", "attempts", endpoint_id)["data"], "the attempt")
    assert run_with_and_without_secret("replay", endpoint_id, "--event-id", event_id) == {"replayed": 1}
    assert receiver.wait_for_request(1).headers["webhook-id"] == event_id
    run_with_and_without_secret("delete", endpoint_id)
    assert unsigned_terminal.run_json("endpoints", "list")["data"] == []


def test_operator_lists_disables_and_deletes_a_tenants_endpoint(tenant, new_tenant, receiver):
    terminal = tenant.operator
    del terminal.env["JOBSPINE_KEY"]
    endpoint_id, tenant_option = tenant.create_endpoint(receiver.url)["endpoint_id"], ("--tenant", tenant.name)
    for action in ("disable", "delete"):
        tenant.terminal.run_jobspine("endpoints", action, endpoint_id, *tenant_option, expected_exit_code=3)
        terminal.run_jobspine("endpoints", action, endpoint_id, "--tenant", new_tenant().name, expected_exit_code=4)

    assert terminal.run_json("endpoints", "disable", endpoint_id, *tenant_option)["status"] == "disabled"
    [endpoint] = terminal.run_json("endpoints", "list", *tenant_option)["data"]
    assert (endpoint["endpoint_id"], endpoint["status"]) == (endpoint_id, "disabled")
    tenant.publish_event({})
    wait_until(
        lambda: "X_WEBHOOK_ENDPOINT_DISABLED" in tenant.api.get(f"/endpoints/{endpoint_id}/attempts").text,
        "the missed event",
    )
    assert receiver.requests == []

    terminal.run_jobspine("endpoints", "delete", endpoint_id, *tenant_option)
    assert tenant.terminal.run_json("endpoints", "list")["data"] == []


def test_audit_log_lists_changes_newest_first_without_secrets(tenant):
    def list_records(*arguments):
        return operator.run_json("audit-log", *arguments)["data"]

    operator = tenant.operator
    operator.run_jobspine("tenants", "set", tenant.name, "--rate-per-s", "50")
    operator.run_jobspine("tenants", "set", tenant.name, "--rate-per-s", "0", expected_exit_code=2)
    operator.run_jobspine("jobs", "stop", "--tenant", tenant.name, "--dry-run")
    operator.run_jobspine("secrets", "set", "AUDITED", stdin="secret-value")

    records = list_records("--limit", "3")
    assert [record["action"] for record in records] == ["set_secret", "set_tenant", "create_key"]
    assert {f"tenant={tenant.name}", f"key_id={tenant.key_id}"} <= set(records[2]["target"].split())
    assert {record["source_ip"] for record in records} == {"127.0.0.1"}
    assert list_records("--since", records[1]["ts_utc"], "--until", records[0]["ts_utc"]) == [records[1]]
    table = operator.run_jobspine("audit-log", "--limit", "3").stdout
    assert "AUDITED" in table
    assert "secret-value" not in table
    assert tenant.key not in table
    tenant.terminal.run_jobspine("audit-log", expected_exit_code=3)
    tenant.terminal.run_jobspine("exports", "create", "audit_log", expected_exit_code=2)
