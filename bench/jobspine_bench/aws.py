"""Calls to the embedded DynamoDB and SQS, which do not verify request signatures."""

from collections.abc import Callable
from typing import Any

from .scope import run_concurrently
from .web import Client, Message, to_bytes

Item = dict[str, Any]
_HEADERS = {
    "content-type": "application/x-amz-json-1.0",
    "x-amz-date": "20270101T000000Z",
    "authorization": "AWS4-HMAC-SHA256 Credential=bench/20270101/us-east-1/any/aws4_request, "
    "SignedHeaders=host, Signature=0",
}


async def _call_service(client: Client, target: str, request: object) -> Any:
    response = await client.send(Message("POST / HTTP/1.1", _HEADERS | {"x-amz-target": target}, to_bytes(request)))
    if response.status != 200:
        raise RuntimeError(f"{target} returned {response.status}: {response.body[:300]!r}")
    return response.json()


async def call_dynamodb(client: Client, operation: str, **request: object) -> Any:
    return await _call_service(client, f"DynamoDB_20120810.{operation}", request)


async def call_sqs(client: Client, operation: str, **request: object) -> Any:
    return await _call_service(client, f"AmazonSQS.{operation}", request)


async def create_tenant_table(client: Client, table: str) -> None:
    """Creates an export source's table, with the partition key `org` and the numeric sort key `id`."""
    keys = (("org", "HASH", "S"), ("id", "RANGE", "N"))
    await call_dynamodb(
        client,
        "CreateTable",
        TableName=table,
        BillingMode="PAY_PER_REQUEST",
        KeySchema=[{"AttributeName": name, "KeyType": key_type} for name, key_type, _ in keys],
        AttributeDefinitions=[
            {"AttributeName": name, "AttributeType": attribute_type} for name, _, attribute_type in keys
        ],
    )


async def scan_table(client: Client, table: str, *attributes: str) -> list[dict[str, str]]:
    """Returns the string and number `attributes` of every item, as text. Null attributes are omitted."""
    names = {f"#a{index}": name for index, name in enumerate(attributes)}
    request = {"TableName": table, "ProjectionExpression": ",".join(names), "ExpressionAttributeNames": names}
    rows = []
    while True:
        page = await call_dynamodb(client, "Scan", **request)
        for item in page["Items"]:
            rows.append({name: text for name, value in item.items() if (text := value.get("S") or value.get("N"))})
        if "LastEvaluatedKey" not in page:
            return rows
        request["ExclusiveStartKey"] = page["LastEvaluatedKey"]


async def fill_table(client: Client, table: str, item_count: int, create_item: Callable[[int], Item]) -> None:
    async def put_batch(batch_index: int) -> None:
        indexes = range(batch_index * 25, min(item_count, batch_index * 25 + 25))
        requests = {table: [{"PutRequest": {"Item": create_item(index)}} for index in indexes]}
        if (await call_dynamodb(client, "BatchWriteItem", RequestItems=requests)).get("UnprocessedItems"):
            raise RuntimeError(f"BatchWriteItem on {table} returned UnprocessedItems")

    await run_concurrently(-(-item_count // 25), 4, put_batch)
