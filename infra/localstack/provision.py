#!/usr/bin/env python3
"""Creates Jobspine's bucket, queues and secrets on LocalStack, and writes an environment file that points to them.

The running `jobspine dev` still serves the tables. Its secrets are copied, so that its API keys remain valid.
"""

import argparse
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import boto3

QUEUES = ("jobs", "exports", "webhooks")


def provision_resources(endpoint: str, data_directory: Path) -> dict[str, str]:
    dev_variables = dict(line.split("=", 1) for line in (data_directory / "env").read_text().splitlines())
    aws = boto3.Session(
        dev_variables["AWS_ACCESS_KEY_ID"],
        dev_variables["AWS_SECRET_ACCESS_KEY"],
        region_name=dev_variables["AWS_REGION"],
    )
    aws.client("s3", endpoint_url=endpoint).create_bucket(Bucket=dev_variables["JOBSPINE_BUCKET"])

    sqs = aws.client("sqs", endpoint_url=endpoint)
    for name in QUEUES:
        dead_letter_url = sqs.create_queue(QueueName=f"{name}-dead")["QueueUrl"]
        arn = sqs.get_queue_attributes(QueueUrl=dead_letter_url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
        redrive = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 5})
        url = sqs.create_queue(QueueName=name, Attributes={"RedrivePolicy": redrive})["QueueUrl"]

    secrets = aws.client("secretsmanager", endpoint_url=endpoint)
    for secret, value in json.loads((data_directory / "secrets.json").read_text()).items():
        with suppress(secrets.exceptions.ResourceExistsException):
            secrets.create_secret(Name=secret)
        secrets.put_secret_value(SecretId=secret, SecretString=value)

    endpoints = {f"AWS_ENDPOINT_URL_{service}": endpoint for service in ("S3", "SQS", "SECRETS_MANAGER")}
    return dev_variables | endpoints | {"JOBSPINE_QUEUE_URL_PREFIX": url.removesuffix(QUEUES[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endpoint", default="http://127.0.0.1:4566")
    parser.add_argument("--data-dir", type=Path, default=".jobspine", help="the data directory of `jobspine dev`")
    args = parser.parse_args()
    if not (args.data_dir / "env").exists():
        sys.exit(f"{args.data_dir}/env is missing; run `jobspine dev --services-only` first")
    variables = provision_resources(args.endpoint, args.data_dir)
    os.umask(0o077)
    path = args.data_dir / "localstack/env"
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    print(path)


if __name__ == "__main__":
    main()
