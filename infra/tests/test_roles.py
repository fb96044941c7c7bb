"""Checks which actions each function's role is denied. Each test also makes an allowed call as a control."""

import json
from collections.abc import Callable
from typing import Any

import boto3
import pytest
from botocore.exceptions import ClientError
from processes import REGION
from stack import FUNCTIONS, STACK_NAME, Stack

JOBS, LEDGER = f"{STACK_NAME}-jobs", f"{STACK_NAME}-cognitive_cost"
AUDIT_LOG, WEBHOOKS = f"{STACK_NAME}-audit_log", f"{STACK_NAME}-webhooks"


def is_denied(call: Callable[..., object], **request: object) -> bool:
    try:
        call(**request)
    except ClientError as error:
        if "AccessDenied" in error.response["Error"]["Code"]:
            return True
        raise
    return False


@pytest.fixture(scope="module")
def job_id(stack: Stack) -> str:
    """A failed job, which has a payload, a cost row and diagnostics."""
    return str(stack.wait_for_end(stack.submit("shout", "refuse"))["job_id"])


def test_only_the_admin_function_reads_diagnostics(stack: Stack, job_id: str) -> None:
    key = stack.cli.run_json("jobs", "show", job_id)["diagnostics_ref"]
    for function in FUNCTIONS:
        s3 = stack.assume_function_role(function).client("s3", **stack.client_options)
        assert is_denied(s3.get_object, Bucket=stack.bucket, Key=key) == (function != "Admin"), function
    gate = stack.assume_function_role("Gate").client("s3", **stack.client_options)
    assert not is_denied(gate.get_object, Bucket=stack.bucket, Key=f"default/payloads/{job_id}.json")
    assert is_denied(gate.list_objects_v2, Bucket=stack.bucket)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_no_role_changes_a_cost_row_or_deletes_a_job(stack: Stack, job_id: str, function: str) -> None:
    dynamodb = stack.assume_function_role(function).client("dynamodb", **stack.client_options)
    job: dict[str, Any] = {"job_id": {"S": job_id}}
    cost = job | {"seq": {"N": "0"}}
    assert not is_denied(dynamodb.get_item, TableName=f"{STACK_NAME}-control", Key={"pk": {"S": "a"}, "sk": {"S": "b"}})

    update = {"TableName": LEDGER, "Key": cost, "UpdateExpression": "REMOVE cost_usd"}
    assert is_denied(dynamodb.update_item, **update)
    assert is_denied(dynamodb.transact_write_items, TransactItems=[{"Update": update}])
    assert function == "Worker" or is_denied(dynamodb.put_item, TableName=LEDGER, Item=cost)
    for table, key in ((LEDGER, cost), (JOBS, job)):
        assert is_denied(dynamodb.delete_item, TableName=table, Key=key)
        assert is_denied(dynamodb.transact_write_items, TransactItems=[{"Delete": {"TableName": table, "Key": key}}])
        assert is_denied(dynamodb.batch_write_item, RequestItems={table: [{"DeleteRequest": {"Key": key}}]})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_audit_log_is_insert_only(stack: Stack, function: str) -> None:
    dynamodb = stack.assume_function_role(function).client("dynamodb", **stack.client_options)
    # No function reads this partition.
    key = {"pk": {"S": "role-test"}, "sk": {"S": function}}
    query = {"KeyConditionExpression": "pk = :pk", "ExpressionAttributeValues": {":pk": key["pk"]}}
    assert is_denied(dynamodb.query, TableName=AUDIT_LOG, **query) == (function not in ("Admin", "Export"))

    put, delete = {"TableName": AUDIT_LOG, "Item": key}, {"TableName": AUDIT_LOG, "Key": key}
    update = delete | {"UpdateExpression": "REMOVE source_ip"}
    assert is_denied(dynamodb.put_item, **put) == (function != "Admin")
    assert is_denied(dynamodb.transact_write_items, TransactItems=[{"Put": put}]) == (function != "Admin")
    assert is_denied(dynamodb.update_item, **update)
    assert is_denied(dynamodb.delete_item, **delete)
    for operation in ({"Update": update}, {"Delete": delete}):
        assert is_denied(dynamodb.transact_write_items, TransactItems=[operation])
    for request in ({"PutRequest": {"Item": key}}, {"DeleteRequest": {"Key": key}}):
        assert is_denied(dynamodb.batch_write_item, RequestItems={AUDIT_LOG: [request]})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_rerun_transaction_is_allowed_only_for_roles_that_submit_jobs(stack: Stack, function: str) -> None:
    """IAM authorizes each item of a transaction separately, so this one needs PutItem and UpdateItem."""
    dynamodb = stack.assume_function_role(function).client("dynamodb", **stack.client_options)
    # These items have no index attributes, so no function reads them.
    previous, rerun = ({"job_id": {"S": f"role-test-{function}-{run}"}} for run in ("previous", "rerun"))
    supersede = {"UpdateExpression": "SET superseded_by = :id", "ExpressionAttributeValues": {":id": rerun["job_id"]}}
    items = [{"Put": {"TableName": JOBS, "Item": rerun}}, {"Update": {"TableName": JOBS, "Key": previous, **supersede}}]
    is_allowed = function in ("Admin", "Gate", "Scheduler")
    assert is_denied(dynamodb.transact_write_items, TransactItems=items) != is_allowed
    for key in (previous, rerun):
        assert ("Item" in stack.dynamodb.get_item(TableName=JOBS, Key=key)) == is_allowed


@pytest.mark.parametrize("function", FUNCTIONS)
def test_newest_jobs_are_readable_only_by_expected_roles(stack: Stack, job_id: str, function: str) -> None:
    dynamodb = stack.assume_function_role(function).client("dynamodb", **stack.client_options)
    query = {"KeyConditionExpression": "time_shard = :shard", "ExpressionAttributeValues": {":shard": {"S": "#0"}}}
    is_query_denied = is_denied(dynamodb.query, TableName=JOBS, IndexName="by_time", **query)
    assert is_query_denied == (function not in ("Worker", "Export", "Admin"))
    is_batch_denied = is_denied(dynamodb.batch_get_item, RequestItems={JOBS: {"Keys": [{"job_id": {"S": job_id}}]}})
    assert is_batch_denied == (function in ("Webhook", "Scheduler"))


def test_admin_role_deletes_endpoints_only_in_webhooks_table(stack: Stack) -> None:
    dynamodb = stack.assume_function_role("Admin").client("dynamodb", **stack.client_options)
    key = {"pk": {"S": "endpoints#role-test"}, "sk": {"S": "missing"}}
    assert not is_denied(dynamodb.delete_item, TableName=WEBHOOKS, Key=key)
    for table in ("control", "ops", "webhook_attempts"):
        assert is_denied(dynamodb.delete_item, TableName=f"{STACK_NAME}-{table}", Key=key), table


def test_each_secret_is_readable_only_by_expected_roles(stack: Stack) -> None:
    readers = {
        "signing": {"Worker", "Export", "Admin"},
        "data": {"Gate", "Export", "Webhook", "Admin"},
        "admin": {"Admin"},
        "provider/MOCK_KEY": {"Worker"},
    }
    for function in FUNCTIONS:
        get_secret_value = (
            stack.assume_function_role(function).client("secretsmanager", **stack.client_options).get_secret_value
        )
        for name, allowed in readers.items():
            assert is_denied(get_secret_value, SecretId=f"jobspine/{STACK_NAME}/{name}") == (function not in allowed), (
                function,
                name,
            )


def test_bucket_policy_denies_deleting_job_objects_despite_full_s3_access(stack: Stack, job_id: str) -> None:
    iam = stack.aws.client("iam", **stack.client_options)
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}]}
    iam.create_user(UserName="owner")
    iam.put_user_policy(UserName="owner", PolicyName="s3", PolicyDocument=json.dumps(policy))
    keys = iam.create_access_key(UserName="owner")["AccessKey"]
    s3 = boto3.Session(keys["AccessKeyId"], keys["SecretAccessKey"], region_name=REGION).client(
        "s3", **stack.client_options
    )
    assert not is_denied(s3.delete_object, Bucket=stack.bucket, Key="default/anything-else")
    for key in (f"payloads/{job_id}.json", f"envelopes/{job_id}.json", f"diagnostics/{job_id}/failure-1.json"):
        assert is_denied(s3.delete_object, Bucket=stack.bucket, Key=f"default/{key}")
