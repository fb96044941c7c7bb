"""A job on LocalStack's S3, SQS and Secrets Manager. Only .ci/localstack runs this."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
import pytest
import runtime_emulator
from mock_server import PROVIDER_KEY, MockServer
from operator_cli import start_dev_services
from processes import (
    REGION,
    ROOT,
    TOOLS,
    Command,
    build_isolated_env,
    find_free_port,
    is_listening,
    run_command,
    run_in_background,
)

CONFIG = """
[models.small]
provider = "openai"
model = "mock"
base_url = "MOCK_URL/v1"
api_key_secret = "MOCK_KEY"
price = { ref = "test", input = "1", output = "2" }

[job_types.generation]
schemas = { "1" = { type = "object" } }
steps = [{ name = "shout", model = "small", prompt = "{{ input.prompt }}", max_tokens = 20 }]
"""


@pytest.fixture
def localstack(tmp_path: Path) -> Iterator[str]:
    port = find_free_port()
    settings = {
        "DISABLE_EVENTS": "1",
        "DNS_ADDRESS": "0",
        "FILESYSTEM_ROOT": str(tmp_path / "localstack"),
        "GATEWAY_LISTEN": f"127.0.0.1:{port}",
        # The default server binds every interface.
        "GATEWAY_SERVER": "hypercorn",
        "LOCALSTACK_HOST": f"localhost:{port}",
        # Nothing may be downloaded.
        "OUTBOUND_HTTP_PROXY": "http://127.0.0.1:9",
        "OUTBOUND_HTTPS_PROXY": "http://127.0.0.1:9",
        "SKIP_SSL_CERT_DOWNLOAD": "1",
        "SQS_ENDPOINT_STRATEGY": "path",
    }
    endpoint = f"http://127.0.0.1:{port}"
    command: Command = [TOOLS / "localstack/bin/python", "-m", "localstack.runtime.main"]
    env = build_isolated_env(tmp_path, endpoint) | settings
    with run_in_background(command, env, tmp_path / "localstack.log", lambda: is_listening(port)):
        yield endpoint


def test_job_completes_with_verified_envelope(
    localstack: str, binaries: Path, mock: MockServer, tmp_path: Path
) -> None:
    with start_dev_services(binaries / "jobspine", tmp_path, CONFIG.replace("MOCK_URL", mock.url)) as cli:
        provision_command = [sys.executable, str(ROOT / "infra/localstack/provision.py"), "--endpoint", localstack]
        # Run twice to check that provisioning is idempotent.
        for _ in range(2):
            env_file = tmp_path / run_command(provision_command, cli.env, tmp_path).strip()
        env = cli.env | dict(line.split("=", 1) for line in env_file.read_text().splitlines())
        aws = boto3.Session("test", "test", region_name=REGION)
        aws.client("secretsmanager", endpoint_url=localstack).create_secret(
            Name=f"{env['JOBSPINE_SECRET_PREFIX']}provider/MOCK_KEY", SecretString=PROVIDER_KEY
        )

        def invoke(function: str, event: str) -> Any:
            return runtime_emulator.invoke(binaries / f"jobspine-{function}", event, env, tmp_path)

        job_id = json.loads(invoke("gate", runtime_emulator.load_sample_event("submit-job", env))["body"])["job_id"]
        sqs, queue = aws.client("sqs", endpoint_url=localstack), f"{env['JOBSPINE_QUEUE_URL_PREFIX']}jobs"
        (message,) = sqs.receive_message(QueueUrl=queue, WaitTimeSeconds=10)["Messages"]
        record = {"messageId": message["MessageId"], "receiptHandle": message["ReceiptHandle"], "body": message["Body"]}
        assert invoke("worker", json.dumps({"Records": [record]})) == {"batchItemFailures": []}

        job = invoke("gate", runtime_emulator.load_sample_event("get-job", env | {"JOB_ID": job_id}))["body"]
        claims = cli.run_json("verify", "-", "--jwks", f"{env['JOBSPINE_URL']}/.well-known/jwks.json", stdin=job)
        assert claims["result"] == "SAY HELLO."
        stored_objects = aws.client("s3", endpoint_url=localstack).list_objects_v2(Bucket=env["JOBSPINE_BUCKET"])[
            "Contents"
        ]
        assert [stored_object["Key"] for stored_object in stored_objects] == [
            f"default/{kind}/{job_id}.json" for kind in ("envelopes", "payloads")
        ]
