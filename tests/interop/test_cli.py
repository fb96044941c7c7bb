"""End-to-end tests of the CLI."""

import csv
import io
import json
import signal
import time
from decimal import Decimal

import httpx
import pytest
from harness import BINARY, MockServer, Stack, Terminal, find_free_port, replace_required, wait_until


def build_jsonl(count):
    return "".join(json.dumps({"text": f"line {index}"}) + "\n" for index in range(count))


def parse_job_ids(result):
    return [line.split("\t")[1] for line in result.stdout.splitlines()]


def test_init_writes_a_valid_starter_and_never_overwrites(terminal):
    assert "jobspine init" in terminal.run_jobspine("check", expected_exit_code=1).stderr
    terminal.run_jobspine("init")
    assert {row["job_type"] for row in terminal.run_json("check")["data"]} == {"generation", "diagnosis"}
    (terminal.directory / "jobspine.toml").write_text("# mine")
    assert "already exists" in terminal.run_jobspine("init", expected_exit_code=1).stderr
    assert (terminal.directory / "jobspine.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("old", "new", "expected_suggestion"),
    [
        ("max_tokens =", "max_token =", "max_tokens"),
        ('model = "mock"', 'model = "mok"', "mock"),
        ("{{ input.prompt }}", "{{ inptu.prompt }}", "input"),
    ],
)
def test_check_reports_line_number_and_suggestion(project, config, old, new, expected_suggestion):
    (project.directory / "jobspine.toml").write_text(replace_required(config, old, new))
    line = config[: config.index(old)].count("\n") + 1
    message = project.run_jobspine("check", expected_exit_code=1).stderr
    assert f"jobspine.toml:{line}" in message
    assert f"`{expected_suggestion}`" in message


def test_apply_diff_shows_change_without_applying_it(project, config):
    (project.directory / "next.toml").write_text(replace_required(config, "max_tokens = 100", "max_tokens = 123"))
    with Stack(project.directory):
        assert "No changes" in project.run_jobspine("apply", "--diff").stdout
        for _ in range(2):
            assert "100 -> 123" in project.run_jobspine("apply", "next.toml", "--diff").stdout
        assert "Applied" in project.run_jobspine("apply", "next.toml").stdout
        assert "No changes" in project.run_jobspine("apply", "next.toml", "--diff").stdout


def test_empty_configuration_is_not_applied(project):
    (project.directory / "empty.toml").touch()
    with Stack(project.directory):
        project.run_jobspine("apply", "empty.toml", expected_exit_code=1)
        assert "No changes" in project.run_jobspine("apply", "--diff").stdout


def test_dev_reloads_config_and_keeps_running_after_invalid_config(project, config):
    with Stack(project.directory) as stack:
        (project.directory / "jobspine.toml").write_text(config + "[broken")
        stack.dev.wait_for_output("last good configuration")
        (project.directory / "jobspine.toml").write_text(config.replace("job_types.echo", "job_types.mirror"))
        stack.dev.wait_for_output("applied jobspine.toml")
        assert parse_job_ids(project.run_jobspine("jobs", "submit", "mirror", "-", stdin="{}"))


def test_run_prints_only_result_to_stdout(project):
    result = project.run_jobspine("run", "generation", "--set", "prompt=a=b, Grüße")
    assert result.stdout == "<a=b, Grüße>\n"
    assert "1 call, 100 tokens in, 10 out, cost $0.00012" in result.stderr
    assert "envelope verified" in result.stderr
    assert [path.name for path in project.directory.iterdir()] == ["jobspine.toml"]


def test_run_set_overrides_stdin_fields(tenant):
    set_arguments = ["--set", "text=42", "--set", "count=42", "--set", "deep.flag=true"]
    result = tenant.terminal.run_jobspine("run", "echo", "-", *set_arguments, stdin='{"text": "old", "kept": [1]}')
    assert json.loads(result.stdout) == {"text": "42", "count": 42, "deep": {"flag": True}, "kept": [1]}


def test_run_without_model_files_mentions_model_dir_variable(terminal):
    result = terminal.run_jobspine("run", "generation", "--set", "prompt=Hello", expected_exit_code=1)
    assert result.stdout == ""
    assert "JOBSPINE_MODEL_DIR" in result.stderr


def test_run_signs_with_an_adapter_secret(new_tenant):
    assert new_tenant(signed=True).terminal.run_json("run", "echo")["status"] == "completed"


def test_verify_accepts_valid_envelope_and_rejects_tampered_envelope(stack, tenant, terminal):
    job, other = (tenant.terminal.run_json("run", "echo", "--set", f"text={text}") for text in ("mine", "other"))
    url = f"{stack.url}/.well-known/jwks.json"
    (terminal.directory / "jwks.json").write_bytes(httpx.get(url, trust_env=False).content)
    (terminal.directory / "none.json").write_text('{"keys": []}')

    def verify(value, jwks="jwks.json", expected_exit_code=0):
        return terminal.run_jobspine(
            "verify", "-", "--jwks", jwks, stdin=json.dumps(value), expected_exit_code=expected_exit_code
        ).stdout

    assert json.loads(verify(job["envelope"]))["result"] == {"text": "mine"}
    assert verify(job, url) == verify(job["envelope"])
    assert verify({**job["envelope"], "payload": other["envelope"]["payload"]}, expected_exit_code=1) == ""
    assert verify({**job, "result": other["result"]}, expected_exit_code=1) == ""
    assert verify({**job, "job_id": other["job_id"]}, expected_exit_code=1) == ""
    assert verify(job, "none.json", expected_exit_code=1) == ""
    assert verify({}, expected_exit_code=1) == ""


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_submit_resumes_without_duplicate_jobs(new_tenant, tmp_path, stop_signal):
    tenant = new_tenant(rate_per_s=10)
    (tmp_path / "jobs.jsonl").write_text(build_jsonl(25))
    with tenant.terminal.start(BINARY, "jobs", "submit", "echo", "jobs.jsonl", "--concurrency", "2") as first:
        first_id = first.wait_for_output(r"1\t(job_\w+)\n")[1]
        first.stop(stop_signal)
    assert 0 < len(tenant.list_job_ids()) < 25
    job_ids = parse_job_ids(tenant.terminal.run_jobspine("jobs", "submit", "echo", "jobs.jsonl"))
    assert (job_ids[0], len(job_ids)) == (first_id, 25)
    assert sorted(tenant.list_job_ids()) == sorted(job_ids)


def test_submit_continues_after_stdout_is_closed(tenant):
    tenant.terminal.run("sh", "-c", f"{BINARY} jobs submit echo - --concurrency 1 | head -1", stdin=build_jsonl(20))
    assert len(tenant.list_job_ids()) == 20


def test_submit_defaults_to_highest_schema_version_without_duplicate_jobs(project, config):
    submit = ("jobs", "submit", "echo", "-")
    with Stack(project.directory) as stack:
        first = parse_job_ids(project.run_jobspine(*submit, stdin=build_jsonl(2)))
        versions = '[job_types.echo]\nschemas."1.10".type = "array"\nschemas.2.type = "object"'
        (project.directory / "next.toml").write_text(replace_required(config, "[job_types.echo]", versions))
        project.run_jobspine("apply", "next.toml")
        assert "--schema-version" in project.run_jobspine(*submit, stdin=build_jsonl(2), expected_exit_code=1).stderr
        assert parse_job_ids(project.run_jobspine(*submit, "--schema-version", "1", stdin=build_jsonl(2))) == first
        assert len(stack.admin.get("/jobs").json()["data"]) == 2


def test_loopback_traffic_bypasses_proxy(project):
    with MockServer(lambda _: (502, {})) as proxy:
        project.env |= {"HTTP_PROXY": proxy.url, "ALL_PROXY": proxy.url}
        assert project.run_jobspine("run", "generation", "--set", "prompt=direct").stdout == "<direct>\n"
        assert proxy.requests == []


def test_run_does_not_ignore_a_configuration(tenant):
    assert (
        "JOBSPINE_URL"
        in tenant.terminal.run_jobspine("run", "echo", "--config", "other.toml", expected_exit_code=1).stderr
    )


def test_dev_writes_rotated_admin_key_to_gitignored_env_file(project):
    with Stack(project.directory):
        key = project.run_json("secrets", "rotate-admin-key")["key"]
        wait_until(lambda: key in (project.directory / ".jobspine/env").read_text(), "the new key")
        project.run_jobspine("tenants", "list")
    project.run("git", "init")
    assert ".jobspine" not in project.run("git", "status", "--short").stdout


def test_published_event_preserves_number_precision(tenant, receiver):
    tenant.create_endpoint(receiver.url)
    payload = '{"total": 19.90, "id": 123456789012345678901234567890}'
    tenant.operator.run_jobspine("events", "publish", tenant.name, "orders.paid", "-", stdin=payload)
    assert receiver.wait_for_request(0).body.decode() == payload


def test_submit_retries_after_rate_limit(new_tenant):
    tenant, started = new_tenant(rate_per_s=5), time.monotonic()
    assert (
        len(set(parse_job_ids(tenant.terminal.run_jobspine("jobs", "submit", "echo", "-", stdin=build_jsonl(20)))))
        == 20
    )
    assert time.monotonic() - started > 2
    assert tenant.operator.run_json("rejects", "--tenant", tenant.name, "--code", "GATE_RATE")["data"]


def test_submit_reports_invalid_line_numbers(tenant):
    submit = ("jobs", "submit", "echo", "-")
    assert (
        "line 3" in tenant.terminal.run_jobspine(*submit, stdin=build_jsonl(2) + "{oops\n", expected_exit_code=1).stderr
    )
    assert tenant.list_job_ids() == []
    assert (
        "line 3: GATE_STRUCTURE"
        in tenant.terminal.run_jobspine(*submit, stdin=build_jsonl(2) + '{"text": 1}', expected_exit_code=1).stderr
    )
    tenant.terminal.run_jobspine(*submit, stdin=build_jsonl(3))
    assert len(tenant.list_job_ids()) == 3


def test_stop_ends_a_job_unless_it_is_a_dry_run(tenant):
    job_id = tenant.submit("slow", {})
    assert job_id in tenant.operator.run_jobspine("jobs", "stop", "--tenant", tenant.name, "--dry-run").stdout
    assert "failure" not in tenant.terminal.run_json("jobs", "show", job_id)
    tenant.terminal.run_jobspine("jobs", "stop", job_id, expected_exit_code=3)
    tenant.operator.run_jobspine("jobs", "stop", job_id)
    assert "JOB_STOPPED" in tenant.terminal.run_jobspine("jobs", "wait", job_id, expected_exit_code=1).stderr


def test_rerun_reuses_stored_model_response(tenant, provider):
    job = tenant.terminal.run_json("run", "generation", "--set", f"prompt={tenant.name}")
    assert tenant.operator.run_json("ledger", "verify", job["job_id"])["rows"] == 1
    [rerun] = tenant.operator.run_json("jobs", "rerun", job["job_id"])["data"]
    rerun_job = tenant.terminal.run_json("jobs", "wait", rerun["job_id"])
    assert (rerun_job["rerun_of"], rerun_job["result"]) == (job["job_id"], job["result"])
    assert sum(tenant.name.encode() in request.body for request in provider.requests) == 1


def test_usage_is_equal_in_json_csv_and_table_formats(tenant):
    for _ in range(3):
        tenant.wait_for_job(tenant.submit("generation", {"prompt": "Hello"}))
    usage = ("usage", "--tenant", tenant.name)
    wait_until(lambda: tenant.operator.run_json(*usage)["total"]["completed"] == 3, "the totals")
    [from_json] = tenant.operator.run_json(*usage)["data"]
    [from_csv] = csv.DictReader(io.StringIO(tenant.operator.run_jobspine(*usage, "--format", "csv").stdout))
    header, cells = (line.split() for line in tenant.operator.run_jobspine(*usage).stdout.splitlines())
    from_table = dict(zip(map(str.lower, header), cells, strict=True))
    for row in (from_json, from_csv, from_table):
        values = [Decimal(row[name]) for name in ("jobs", "units", "input_tokens", "output_tokens", "cost_usd")]
        assert (row["tenant"], values) == (tenant.name, [3, 6, 300, 30, Decimal("0.00036")])


def test_listen_prints_notification_and_rejects_unsigned_request(tenant):
    with tenant.terminal.start(BINARY, "listen", "--port", "0") as listener:
        url = listener.wait_for_output(r"Listening on (\S+) ")[1]
        [job_id] = parse_job_ids(
            tenant.terminal.run_jobspine("jobs", "submit", "echo", "-", "--webhook-url", url, stdin="{}")
        )
        listener.wait_for_output(rf"verified +job\.completed +{job_id}")
        assert httpx.post(url, content="{}", trust_env=False).status_code == 401
        listener.wait_for_output("REFUSED")


def test_endpoint_lifecycle(tenant, receiver):
    def run_endpoints_command(*arguments):
        return tenant.terminal.run_json("endpoints", *arguments)

    endpoint_id = run_endpoints_command("create", receiver.url, "--topic", "job.failed", "--header", "X-Team: blue")[
        "endpoint_id"
    ]
    event_id = run_endpoints_command("test", endpoint_id)["event_id"]
    assert (receiver.wait_for_request(0).headers["webhook-id"], receiver.wait_for_request(0).headers["x-team"]) == (
        event_id,
        "blue",
    )
    [attempt] = wait_until(lambda: run_endpoints_command("attempts", endpoint_id)["data"], "the attempt")
    assert (attempt["event_id"], attempt["status"]) == (event_id, 200)

    assert run_endpoints_command("update", endpoint_id, "--topic", "orders.paid")["topics"] == ["orders.paid"]
    tenant.operator.run_jobspine("events", "publish", tenant.name, "orders.paid", "-", stdin='{"order": 7}')
    assert json.loads(receiver.wait_for_request(1).body) == {"order": 7}
    assert endpoint_id in tenant.terminal.run_jobspine("endpoints", "list").stdout
    run_endpoints_command("delete", endpoint_id)
    tenant.terminal.run_jobspine("endpoints", "show", endpoint_id, expected_exit_code=4)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_include_subcommands(terminal, shell):
    script = terminal.run_jobspine("completions", shell).stdout
    assert "rotate-secret" in script
    if shell == "bash":
        terminal.run("bash", "-n", stdin=script)


def test_exit_codes_distinguish_failure_types(stack, tenant, terminal):
    assert "JOB_TYPE_NOT_IMPLEMENTED" in tenant.terminal.run_jobspine("run", "diagnosis", expected_exit_code=1).stderr
    assert "/input/prompt" in tenant.terminal.run_jobspine("run", "generation", expected_exit_code=2).stderr
    assert "generation" in tenant.terminal.run_jobspine("run", "generatoin", expected_exit_code=2).stderr
    terminal.run_jobspine("no-such-command", expected_exit_code=2)
    assert "jobspine dev" in terminal.run_jobspine("jobs", "list", expected_exit_code=3).stderr
    Terminal(terminal.directory, JOBSPINE_URL=stack.url, JOBSPINE_KEY="wrong").run_jobspine(
        "jobs", "list", expected_exit_code=3
    )
    tenant.terminal.run_jobspine("jobs", "show", "job_" + "0" * 32, expected_exit_code=4)
    unreachable_terminal = Terminal(
        terminal.directory, JOBSPINE_URL=f"http://127.0.0.1:{find_free_port()}", JOBSPINE_KEY=tenant.key
    )
    assert "cannot reach" in unreachable_terminal.run_jobspine("jobs", "list", expected_exit_code=5).stderr


def test_second_dev_on_same_data_directory_is_rejected(stack):
    terminal = Terminal(stack.directory)
    assert "--data-dir" in terminal.run_jobspine("dev", "--port", "0", expected_exit_code=1).stderr
    assert "demo" in terminal.run_jobspine("tenants", "list").stdout
    assert (stack.directory / ".jobspine/env").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_jobs_and_keys_survive_a_restart(project, stop_signal):
    submit = ("jobs", "submit", "generation", "-")
    with Stack(project.directory) as before:
        [job_id] = parse_job_ids(project.run_jobspine(*submit, stdin='{"prompt": "Hello"}'))
        envelope = project.run_json("jobs", "wait", job_id)["envelope"]
        before.dev.stop(stop_signal)
    with Stack(project.directory) as after:
        assert all(after.env[name] == before.env[name] for name in ("JOBSPINE_KEY", "JOBSPINE_ADMIN_KEY"))
        assert parse_job_ids(project.run_jobspine(*submit, stdin='{"prompt": "Hello"}')) == [job_id]
        assert project.run_json("jobs", "wait", job_id)["envelope"] == envelope
        assert project.run_json("ledger", "verify", job_id)["rows"] == 1
