"""Runs the code blocks of the README and the customer guide verbatim."""

import base64
import hashlib
import json
import shlex
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from harness import Terminal, extract_code_blocks, replace_required
from standardwebhooks import Webhook

GUIDE = "docs/customers.md"


def run_shell_script(terminal, script):
    return terminal.run("bash", "-euo", "pipefail", "-c", script).stdout


def assert_rejects_forged_envelope(terminal, snippet):
    path = terminal.directory / "job.json"
    job = json.loads(path.read_text())
    claims = json.loads(base64.urlsafe_b64decode(job["envelope"]["payload"] + "=="))
    forged = json.dumps({**claims, "result": "Lyon"}).encode()
    job["envelope"]["payload"] = base64.urlsafe_b64encode(forged).decode().rstrip("=")
    path.write_text(json.dumps(job))
    assert "InvalidSignatureError" in terminal.run("python", "-c", snippet, expected_exit_code=1).stderr


def test_readme_submits_polls_and_verifies(stack):
    [curl], [python] = extract_code_blocks("README.md", "sh", "curl"), extract_code_blocks("README.md", "python")
    job = json.loads(run_shell_script(Terminal(stack.directory), curl))
    assert job["status"] == "completed"
    assert json.loads(run_shell_script(Terminal(stack.directory), curl))["job_id"] == job["job_id"]

    terminal = Terminal(stack.directory, JOBSPINE_URL=stack.url)
    assert terminal.run("python", "-c", python).stdout == "<What is the capital of France?>\n"
    assert_rejects_forged_envelope(terminal, python)


def test_readme_job_runs(tmp_path, provider):
    [config], [command] = (
        extract_code_blocks("README.md", "toml"),
        extract_code_blocks("README.md", "sh", "run translate"),
    )
    config = replace_required(config, "[models.fast]\n", f'[models.fast]\nbase_url = "{provider.url}/v1"\n')
    (tmp_path / "jobspine.toml").write_text(config)
    result = Terminal(tmp_path, OPENAI_API_KEY="test").run_jobspine(*shlex.split(command.removeprefix("cargo run --")))
    assert json.loads(result.stdout) == [
        "<Translate into French: Good morning.>",
        "<Translate into French: See you soon.>",
    ]


def test_guide_submits_polls_lists_and_verifies(tenant):
    [listed_job] = json.loads(run_shell_script(tenant.terminal, "".join(extract_code_blocks(GUIDE, "sh"))))["data"]
    assert (listed_job["status"], listed_job["metadata"]) == ("completed", {"order": 1042})
    [python] = extract_code_blocks(GUIDE, "python", "import jwt")
    assert tenant.terminal.run("python", "-c", python).stdout == "<Hello>\n"
    assert_rejects_forged_envelope(tenant.terminal, python)


def test_envelope_contains_hash_of_request_body(stack, tenant):
    body = '{ "job_type":"echo",\n "schema_version": "1", "input": {"text": "Grüße, 世界 🎉"}}'.encode()
    job = tenant.wait_for_job(tenant.api.post("/jobs", content=body).raise_for_status().json()["job_id"])
    token = "{protected}.{payload}.{signature}".format(**job["envelope"])
    key = jwt.PyJWKClient(f"{stack.url}/.well-known/jwks.json").get_signing_key_from_jwt(token)
    claims = jwt.decode(token, key, algorithms=["EdDSA"])
    assert claims["payload_sha256"] == hashlib.sha256(body).hexdigest()
    assert (claims["tenant"], claims["result"]) == (tenant.name, {"text": "Grüße, 世界 🎉"})


def test_idempotency_matches_guide(tenant):
    def send(body, **options):
        return tenant.api.post("/jobs", content=json.dumps(body, **options), headers={"Idempotency-Key": "one"})

    body = {"job_type": "echo", "schema_version": "1", "input": {"text": "a", "more": 1}}
    assert send({**body, "input": {"text": 1}}).json()["pointer"] == "/input/text"
    assert send(body).json()["job_id"] == send(body, indent=2, sort_keys=True).json()["job_id"]
    assert send({**body, "input": {}}).json()["code"] == "GATE_IDEMPOTENCY"


def test_guide_signed_submission_is_idempotent(new_tenant):
    tenant, [python] = new_tenant(signed=True), extract_code_blocks(GUIDE, "python", "standardwebhooks")
    first, second = (tenant.terminal.run("python", "-c", python).stdout.strip() for _ in range(2))
    assert first == second
    assert tenant.wait_for_job(first)["result"] == "<Hello>"


@pytest.mark.parametrize("signature_error", ["unsigned", "changed", "stale"])
def test_submission_with_invalid_signature_creates_no_job(new_tenant, signature_error):
    tenant = new_tenant(signed=True)
    body = json.dumps({"job_type": "echo", "schema_version": "1", "input": {}})
    signed_at = datetime.now(UTC) - timedelta(minutes=6 if signature_error == "stale" else 0)
    signature = Webhook(tenant.terminal.env["JOBSPINE_ADAPTER_SECRET"]).sign("one", signed_at, body)
    headers = {
        "webhook-id": "one",
        "webhook-timestamp": str(int(signed_at.timestamp())),
        "webhook-signature": signature,
    }
    response = tenant.api.post(
        "/jobs",
        content=body + " " if signature_error == "changed" else body,
        headers={} if signature_error == "unsigned" else headers,
    )
    assert (response.status_code, response.json()["code"]) == (401, "GATE_SIGNATURE")
    assert tenant.list_job_ids() == []
