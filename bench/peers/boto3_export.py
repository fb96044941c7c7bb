"""A plain boto3 export: query a page, write it as CSV, put it, repeat. Prints the row count and duration.

boto3_export.py TABLE TENANT PAGE_ROWS COLUMN...
"""

import csv
import io
import json
import os
import sys
import time
import uuid

import boto3


def main(table: str, tenant: str, page_rows: str, *columns: str) -> None:
    dynamodb, s3 = boto3.client("dynamodb"), boto3.client("s3")
    start_time, prefix, row_count = time.perf_counter(), f"peer/{uuid.uuid4().hex}", 0
    pages = dynamodb.get_paginator("query").paginate(
        TableName=table,
        KeyConditionExpression="org = :tenant",
        ExpressionAttributeValues={":tenant": {"S": tenant}},
        ConsistentRead=True,
        PaginationConfig={"PageSize": int(page_rows)},
    )
    for page_index, page in enumerate(pages):
        part = io.StringIO()
        writer = csv.writer(part, lineterminator="\n")
        if page_index == 0:
            writer.writerow(columns)
        for item in page["Items"]:
            writer.writerow([next(iter(item[name].values())) if name in item else "" for name in columns])
        s3.put_object(
            Bucket=os.environ["JOBSPINE_BUCKET"], Key=f"{prefix}/part-{page_index}", Body=part.getvalue().encode()
        )
        row_count += page["Count"]
    print(json.dumps({"rows": row_count, "seconds": time.perf_counter() - start_time}))


if __name__ == "__main__":
    main(*sys.argv[1:])
