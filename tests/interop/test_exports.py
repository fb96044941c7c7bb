"""Exports an operator's table and reads the files with DuckDB and pandas."""

import csv
from datetime import date, timedelta
from decimal import Decimal

import boto3
import duckdb
import pandas as pd
import pytest
from harness import Tenant

COLUMNS = ["id", "placed_on", "total", "quantity", "paid", "note"]
NOTES = ["plain", 'a "quote", a comma', "two\nlines", "Grüße, 世界 🎉", "=1+1", None]
ROWS = [
    (f"o{n:04}", date(2027, 1, 1) + timedelta(n), n * 1.25 - 10, n - 3, n % 2 == 0, NOTES[n % len(NOTES)])
    for n in range(130)
]


def get_expected_rows(file_format):
    """CSV escapes text that a spreadsheet would evaluate as a formula. Negative numbers are not escaped."""
    return [(*row[:-1], "'=1+1" if (file_format, row[-1]) == ("csv", "=1+1") else row[-1]) for row in ROWS]


@pytest.fixture(scope="module")
def owner(stack, tmp_path_factory):
    dynamodb = boto3.resource(
        "dynamodb",
        endpoint_url=stack.env["AWS_ENDPOINT_URL_DYNAMODB"],
        region_name=stack.env["AWS_REGION"],
        aws_access_key_id=stack.env["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=stack.env["AWS_SECRET_ACCESS_KEY"],
    )
    table = dynamodb.create_table(
        TableName="orders",
        KeySchema=[{"AttributeName": "org_id", "KeyType": "HASH"}, {"AttributeName": "id", "KeyType": "RANGE"}],
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in ("org_id", "id")],
        BillingMode="PAY_PER_REQUEST",
    )
    with table.batch_writer() as batch:
        for order, day, total, *rest in ROWS:
            cells = zip(COLUMNS, (order, day.isoformat(), Decimal(total), *rest), strict=True)
            item = {name: value for name, value in cells if value is not None}
            batch.put_item({**item, "org_id": "shop", "card": "undeclared"})
        batch.put_item({"org_id": "rival", "id": "theirs"})
    return Tenant(stack, "shop", tmp_path_factory.mktemp("exports"))


@pytest.fixture(scope="module", params=["csv", "ndjson"])
def download(request, owner):
    path = owner.terminal.directory / f"orders.{request.param}"
    export = owner.terminal.run_json(
        "exports", "create", "orders", "--format", request.param, "--batch", "50", "-o", path
    )
    assert (export["rows"], export["parts"]) == (130, 3)
    return request.param, path


def test_duckdb_reads_the_rows_and_types(download):
    file_format, path = download
    table = duckdb.read_csv(str(path)) if file_format == "csv" else duckdb.read_json(str(path))
    assert table.columns == COLUMNS
    # DuckDB's JSON reader widens any column of both negative and positive integers.
    integer = "BIGINT" if file_format == "csv" else "HUGEINT"
    assert [str(column_type) for column_type in table.types] == [
        "VARCHAR",
        "DATE",
        "DOUBLE",
        integer,
        "BOOLEAN",
        "VARCHAR",
    ]
    assert table.fetchall() == get_expected_rows(file_format)


def test_pandas_reads_the_rows_and_types(download):
    file_format, path = download
    frame = pd.read_csv(path) if file_format == "csv" else pd.read_json(path, lines=True)
    assert list(frame.columns) == COLUMNS
    assert [str(column_type) for column_type in frame.dtypes] == ["str", "str", "float64", "int64", "bool", "str"]
    rows = [
        (order, date.fromisoformat(day), *middle, None if pd.isna(note) else note)
        for order, day, *middle, note in frame.itertuples(index=False)
    ]
    assert rows == get_expected_rows(file_format)


def test_duckdb_globs_parts_that_each_have_a_header(owner, tmp_path):
    request = {"source": "orders", "format": "csv", "batch": 50, "header": "every"}
    job_id = owner.api.post("/exports", json=request).raise_for_status().json()["job_id"]
    for part_index in range(owner.wait_for_job(job_id)["result"]["parts"]):
        part = owner.api.get(f"/exports/{job_id}/parts/{part_index}", follow_redirects=True).raise_for_status()
        (tmp_path / f"{part_index}.csv").write_bytes(part.content)
    assert duckdb.read_csv(f"{tmp_path}/*.csv").order("id").fetchall() == get_expected_rows("csv")


def test_tenant_without_rows_gets_only_the_header(owner, tenant, tmp_path):
    tenant.terminal.run_jobspine("exports", "create", "orders", "-o", "empty.csv")
    frame = pd.read_csv(tmp_path / "empty.csv")
    assert (list(frame.columns), len(frame)) == (COLUMNS, 0)


def test_export_is_downloaded_later_and_only_by_its_owner(new_tenant, tmp_path):
    tenant, other_tenant = new_tenant(), new_tenant()
    job_id = tenant.wait_for_job(tenant.submit("echo", {}))["job_id"]
    export = tenant.terminal.run_json("exports", "create", "jobs", "--columns", "job_id,status")["job_id"]
    other_tenant.terminal.run_jobspine("exports", "download", export, expected_exit_code=4)
    assert list(tmp_path.iterdir()) == []
    tenant.terminal.run_jobspine("exports", "download", export)
    with (tmp_path / f"{export}.csv").open(newline="") as file:
        assert {"job_id": job_id, "status": "completed"} in list(csv.DictReader(file))
