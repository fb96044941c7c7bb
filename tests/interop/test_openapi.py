"""Checks both APIs against their OpenAPI documents, with schemathesis and a generated client."""

import json
from pathlib import Path

import pytest
from harness import Stack, Tenant, Terminal

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"

CLIENT_SCRIPT = """
import os
from client import AuthenticatedClient
from client.api.default import get_job, list_jobs, submit_job
from client.models import Problem, Submission

with AuthenticatedClient(os.environ["JOBSPINE_URL"], token=os.environ["JOBSPINE_KEY"]) as client:
    body = Submission(job_type="generation", schema_version="1", input_={"prompt": "Hello"})
    accepted = submit_job.sync(client=client, body=body, idempotency_key="one")
    job = get_job.sync(accepted.job_id, client=client, prefer="wait=20")
    assert job.envelope.signature
    assert [listed.job_id for listed in list_jobs.sync(client=client).data] == [job.job_id]
    body.schema_version = "2"
    problem = submit_job.sync(client=client, body=body)
    assert isinstance(problem, Problem)
    print(job.status, job.result, problem.code, problem.accepted)
"""


def test_generated_client_runs_a_job(stack, tenant):
    source = f"{stack.url}/openapi.json"
    options = ["--meta", "none", "--output-path", "client", "--fail-on-warning"]
    tenant.terminal.run("openapi-python-client", "generate", "--url", source, *options)
    result = tenant.terminal.run("python", "-c", CLIENT_SCRIPT)
    assert result.stdout == "completed <Hello> GATE_SCHEMA_VERSION ['1']\n"


def seed_resources(tenant):
    """Creates one resource of each type, so that success responses are checked as well as error responses."""
    endpoint = tenant.create_endpoint("https://hooks.invalid/")["endpoint_id"]
    export = tenant.api.post("/exports", json={"source": "jobs", "format": "csv"}).json()["job_id"]
    jobs = [tenant.submit("generation", {"prompt": "Hello"}, metadata={"a": 1}), export]
    assert [tenant.wait_for_job(job_id)["status"] for job_id in jobs] == ["completed", "completed"]
    assert tenant.api.post("/jobs", content="{").status_code == 400
    return {"job_id": [*jobs, tenant.submit("slow", {})], "endpoint_id": [endpoint], "tenant": [tenant.name], "n": [0]}


@pytest.mark.parametrize("api", ["tenant", "operator"])
def test_schemathesis_finds_no_server_error_and_no_response_outside_the_spec(project, api):
    # A separate stack, with the private-address check on. The operator's run cannot revoke its admin key.
    with Stack(project.directory) as stack:
        tenant = Tenant(stack, "fuzzed", project.directory, rate_per_s=10_000)
        key, path = (tenant.key, "") if api == "tenant" else (stack.env["JOBSPINE_ADMIN_KEY"], "/admin/v1")
        hooks = str(Path(__file__).with_name("schemathesis_hooks.py"))
        terminal = Terminal(project.directory, SCHEMATHESIS_HOOKS=hooks, KNOWN_IDS=json.dumps(seed_resources(tenant)))
        result = terminal.run(
            *("schemathesis", "run", f"{stack.url}{path}/openapi.json", "--url", stack.url),
            *("--header", f"Authorization: Bearer {key}", "--checks", CHECKS),
            *("--exclude-operation-id", "rotate_admin_key", "--phases", "coverage,fuzzing"),
            *("--seed", "1", "--max-examples", "20", "--generation-database", "none", "--no-shrink"),
            *("--suppress-health-check", "all", "--continue-on-failure"),
        )
        print(result.stdout)
        assert stack.create_client(key, path or "/v1").get("/jobs").status_code == 200, (
            "the API key was invalidated during fuzzing"
        )
        endpoints = stack.admin.get("/tenants/fuzzed/endpoints").json()["data"]
        assert {endpoint["url"] for endpoint in endpoints} <= {"https://hooks.invalid/"}
