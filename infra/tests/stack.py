"""A client for a deployed stack's AWS resources and HTTP API."""

import json
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import boto3
from operator_cli import Cli
from processes import REGION, run_command, wait_until

STACK_NAME = "spine"
ACCOUNT = "000000000000"
FUNCTIONS = ("Gate", "Worker", "Export", "Webhook", "Scheduler", "Admin")


def format_table_arn(name: str) -> str:
    return f"arn:aws:dynamodb:{REGION}:{ACCOUNT}:table/{name}"


class Stack:
    def __init__(self, cli: Cli) -> None:
        self.cli = cli
        self.endpoint = cli.env["AWS_ENDPOINT_URL"]
        self.tls = ssl.create_default_context(cafile=cli.env["AWS_CA_BUNDLE"])
        self.client_options: dict[str, Any] = {"endpoint_url": self.endpoint, "verify": cli.env["AWS_CA_BUNDLE"]}
        self.aws = boto3.Session("test", "test", region_name=REGION)
        self.cloudformation = self.aws.client("cloudformation", **self.client_options)
        self.dynamodb = self.aws.client("dynamodb", **self.client_options)
        self.functions = self.aws.client("lambda", **self.client_options)
        self.logs = self.aws.client("logs", **self.client_options)
        self.s3 = self.aws.client("s3", **self.client_options)
        self.secrets = self.aws.client("secretsmanager", **self.client_options)

    def deploy(self, build: Path, export_seconds: int) -> None:
        readable_tables = ",".join(map(format_table_arn, ("orders", "invoices", "invoices/index/by_org")))
        # The most permissive WritableTables value, so that the role tests cover the worst case.
        parameters = [f"ReadableTables={readable_tables}", f"WritableTables={format_table_arn('*')}"]
        command = (
            f"sam deploy --stack-name {STACK_NAME} --resolve-s3 --capabilities CAPABILITY_IAM --no-confirm-changeset"
        )
        template = ["--template", str(build / "template.yaml")]
        overrides = ["--parameter-overrides", f"ExportSeconds={export_seconds}", *parameters]
        run_command(
            [*command.split(), *template, *overrides],
            self.cli.env | {"SAM_CLI_POLL_DELAY": "1"},
            self.cli.working_directory,
        )
        self.url = f"{self.endpoint}/_aws/execute-api/{self.get_physical_id('Api')}"
        self.bucket = self.get_physical_id("Bucket")

    def get_physical_id(self, logical_id: str) -> str:
        response = self.cloudformation.describe_stack_resource(StackName=STACK_NAME, LogicalResourceId=logical_id)
        return response["StackResourceDetail"]["PhysicalResourceId"]

    def get_admin_key(self) -> str:
        secret = self.secrets.get_secret_value(SecretId=f"jobspine/{STACK_NAME}/admin")
        return str(json.loads(secret["SecretString"])["key"])

    def get_variables(self, function: str) -> dict[str, str]:
        configuration = self.functions.get_function_configuration(
            FunctionName=self.get_physical_id(f"{function}Function")
        )
        return configuration["Environment"]["Variables"]

    def set_variables(self, function: str, variables: dict[str, str]) -> None:
        name = self.get_physical_id(f"{function}Function")
        self.functions.update_function_configuration(FunctionName=name, Environment={"Variables": variables})
        self.functions.get_waiter("function_updated_v2").wait(FunctionName=name)

    def assume_function_role(self, function: str) -> boto3.Session:
        """Returns a session with the role of `function`. MiniStack lets the account's root assume any role."""
        role = self.functions.get_function_configuration(FunctionName=self.get_physical_id(f"{function}Function"))[
            "Role"
        ]
        credentials = self.aws.client("sts", **self.client_options).assume_role(RoleArn=role, RoleSessionName="test")[
            "Credentials"
        ]
        return boto3.Session(
            credentials["AccessKeyId"], credentials["SecretAccessKey"], credentials["SessionToken"], REGION
        )

    def get_log_lines(self, function: str) -> list[dict[str, Any]]:
        pages = self.logs.get_paginator("filter_log_events").paginate(
            logGroupName=self.get_physical_id(f"{function}Logs")
        )
        lines = [line for page in pages for event in page["events"] for line in event["message"].splitlines()]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def send_request(
        self, path: str, body: object = None, key: str | None = None, extra_headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        headers = {"authorization": f"Bearer {key or self.cli.env['JOBSPINE_KEY']}", "content-type": "application/json"}
        headers |= extra_headers or {}
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, context=self.tls, timeout=40) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def submit(self, job_type: str, text: str, key: str | None = None, **fields: str) -> str:
        body = {"job_type": job_type, "schema_version": "1", "input": {"text": text}, **fields}
        status, response_body = self.send_request("/v1/jobs", body, key)
        assert status == 202, response_body
        return str(json.loads(response_body)["job_id"])

    def wait_for_end(self, job_id: str, key: str | None = None) -> Any:
        def get_job_if_ended() -> Any:
            job = json.loads(self.send_request(f"/v1/jobs/{job_id}", key=key)[1])
            return job if job["status"] in ("completed", "failed") else None

        return wait_until(get_job_if_ended, f"{job_id} to end")

    def verify(self, job: object, expected_exit_code: int = 0) -> str:
        return self.cli(
            "verify",
            "-",
            "--jwks",
            f"{self.url}/.well-known/jwks.json",
            stdin=json.dumps(job),
            expected_exit_code=expected_exit_code,
        )
