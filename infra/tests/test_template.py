"""Checks of template.yaml that need no deployment."""

from pathlib import Path
from typing import Any

import sam
import yaml
from processes import ROOT, build_isolated_env, run_command
from stack import FUNCTIONS


def get_resources(resource_type: str) -> dict[str, Any]:
    # The base loader ignores CloudFormation's tags, and leaves every scalar as text.
    template = yaml.load((ROOT / "template.yaml").read_text(), yaml.BaseLoader)
    return {name: resource for name, resource in template["Resources"].items() if resource["Type"] == resource_type}


def get_policy_statements(function: str) -> list[Any]:
    """A statement under `!If` is returned as the list of the condition's name and both branches."""
    (policy,) = get_resources("AWS::Serverless::Function")[f"{function}Function"]["Properties"]["Policies"]
    return list(policy["Statement"])


def test_template_passes_lint(tmp_path: Path) -> None:
    run_command(
        ["sam", "validate", "--lint", "--template", ROOT / "template.yaml"], build_isolated_env(tmp_path), tmp_path
    )


def test_architecture_parameter_is_passed_to_compiler(tmp_path: Path, binaries: Path) -> None:
    sam.build_template(ROOT / "template.yaml", tmp_path, binaries, "--parameter-overrides", "Architecture=arm64")
    commands = (tmp_path / "target/commands").read_text().splitlines()
    assert len(commands) == 6 and all("--arm64" in command for command in commands)


def test_template_supports_concurrency_quota_of_ten() -> None:
    for function in get_resources("AWS::Serverless::Function").values():
        assert "ReservedConcurrentExecutions" not in function["Properties"]
    for trigger in get_resources("AWS::Lambda::EventSourceMapping").values():
        assert "MaximumConcurrency" in trigger["Properties"]["ScalingConfig"]


def test_trigger_settings_match_queue_and_function() -> None:
    functions, queues = get_resources("AWS::Serverless::Function"), get_resources("AWS::SQS::Queue")
    for resource in get_resources("AWS::Lambda::EventSourceMapping").values():
        trigger = resource["Properties"]
        function = functions[trigger["FunctionName"]]["Properties"]
        queue = queues[trigger["EventSourceArn"].removesuffix(".Arn")]["Properties"]
        assert trigger["FunctionResponseTypes"] == ["ReportBatchItemFailures"]
        assert function["RecursiveLoop"] == "Allow"
        assert int(queue["VisibilityTimeout"]) > int(function["Timeout"])
        assert int(queue["RedrivePolicy"]["maxReceiveCount"]) >= 5


def test_admin_role_deletes_only_endpoint_partitions() -> None:
    """MiniStack does not evaluate dynamodb:LeadingKeys, so the role tests cannot check this condition."""
    (statement,) = (item for item in get_policy_statements("Admin") if "dynamodb:DeleteItem" in item["Action"])
    assert statement["Resource"] == "WebhooksTable.Arn"
    assert statement["Condition"] == {"ForAllValues:StringLike": {"dynamodb:LeadingKeys": ["endpoints#*"]}}


def test_export_role_gets_only_the_isolation_record_from_ops_table() -> None:
    """The deployed stack's WritableTables matches the ops table, which would hide a missing grant."""
    statements = (item for item in get_policy_statements("Export") if isinstance(item, dict))
    (statement,) = (
        item for item in statements if "dynamodb:GetItem" in item["Action"] and "OpsTable.Arn" in item["Resource"]
    )
    assert statement["Condition"] == {"ForAllValues:StringEquals": {"dynamodb:LeadingKeys": ["isolation"]}}


def test_by_time_index_is_granted_only_to_roles_that_run_jobs() -> None:
    """The admin role has every index. WritableTables hides the export role's grant in the deployed stack."""
    functions = {name for name in FUNCTIONS if "${JobsTable.Arn}/index/by_time" in str(get_policy_statements(name))}
    assert functions == {"Worker", "Export"}


def test_export_role_describes_readable_and_writable_tables() -> None:
    """The deployed stack's WritableTables matches every table, which would hide a missing grant in ReadableTables."""
    statements = {item[0]: item[1] for item in get_policy_statements("Export") if isinstance(item, list)}
    for condition in ("HasReadableTables", "HasWritableTables"):
        assert "dynamodb:DescribeTable" in statements[condition]["Action"]


def test_out_of_credit_alarm_notifies_on_first_failure() -> None:
    alarm = get_resources("AWS::CloudWatch::Alarm")["ModelOutOfCreditAlarm"]["Properties"]
    assert (alarm["Namespace"], alarm["MetricName"]) == ("Jobspine", "ModelOutOfCredit")
    assert (alarm["Threshold"], alarm["EvaluationPeriods"], alarm["AlarmActions"]) == ("0", "1", ["Alarms"])


def test_data_resources_are_retained_on_stack_deletion() -> None:
    for resource_type in ("DynamoDB::Table", "S3::Bucket", "S3::BucketPolicy", "SecretsManager::Secret"):
        for resource in get_resources(f"AWS::{resource_type}").values():
            assert (resource["DeletionPolicy"], resource["UpdateReplacePolicy"]) == ("RetainExceptOnCreate", "Retain")
    for table in get_resources("AWS::DynamoDB::Table").values():
        assert table["Properties"]["PointInTimeRecoverySpecification"] == {"PointInTimeRecoveryEnabled": "true"}
