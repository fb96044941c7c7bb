"""A webhook sender on aiobotocore and aiohttp. It consumes Jobspine's messages, with the same reads and writes.

It implements only the success path: no retries, leases, address checks or encrypted secrets. It prints `ready`, then
runs until killed.
"""

import asyncio
import base64
import hashlib
import hmac
import json
import os
import secrets
import time
from datetime import UTC, datetime, timedelta
from typing import Any

import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session

# Each poller receives up to ten messages per request.
POLLER_COUNT = 20
SECRET = b"whsec_stands_in_for_the_sealed_one"


def format_timestamp(offset_s: int = 0) -> str:
    return (datetime.now(UTC) + timedelta(seconds=offset_s)).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def to_string_attributes(**values: str) -> dict[str, Any]:
    return {name: {"S": value} for name, value in values.items()}


def build_signed_headers(event_id: str, topic: str, body: str) -> dict[str, str]:
    now = int(time.time())
    topic_signature = hmac.digest(SECRET, f"v1:{now}:{event_id}:{topic}:{body}".encode(), hashlib.sha256)
    standard_signature = hmac.digest(SECRET, f"{event_id}.{now}.{body}".encode(), hashlib.sha256)
    return {
        "content-type": "application/json",
        "x-ultimate-webhook-id": event_id,
        "x-ultimate-webhook-topic": topic,
        "x-ultimate-webhook-signature": f"t={now},v1={topic_signature.hex()}",
        "webhook-id": event_id,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{base64.b64encode(standard_signature).decode()}",
    }


async def deliver_event(dynamodb: Any, http: Any, tenant: str, event_id: str, endpoint_id: str) -> None:
    partition, holder = f"event#{tenant}#{event_id}", secrets.token_hex(6)
    delivery = {"TableName": "webhooks", "Key": to_string_attributes(pk=partition, sk=f"to#{endpoint_id}")}
    await dynamodb.update_item(
        **delivery,
        UpdateExpression="SET holder = :holder, next_at = :until, claimed = :yes",
        ConditionExpression="attribute_not_exists(claimed)",
        ExpressionAttributeValues={
            ":holder": {"S": holder},
            ":until": {"S": format_timestamp(60)},
            ":yes": {"BOOL": True},
        },
        ReturnValues="ALL_NEW",
    )
    keys = (
        to_string_attributes(pk=f"endpoints#{tenant}", sk=endpoint_id),
        to_string_attributes(pk=partition, sk="event"),
    )
    reads = (dynamodb.get_item(TableName="webhooks", Key=key, ConsistentRead=True) for key in keys)
    endpoint, event = (output["Item"] for output in await asyncio.gather(*reads))
    topic, body, now = event["topic"]["S"], event["body"]["S"], format_timestamp()
    async with http.post(
        endpoint["url"]["S"], data=body, headers=build_signed_headers(event_id, topic, body)
    ) as response:
        await response.read()
    attempt_keys = to_string_attributes(pk=f"{tenant}#0", sk=f"{now}#{holder}", endpoint_shard=f"{endpoint_id}#0")
    attempt = to_string_attributes(endpoint_id=endpoint_id, event_id=event_id, topic=topic, ts_utc=now)
    await dynamodb.put_item(
        TableName="webhook_attempts",
        Item=attempt_keys | attempt | {"attempt": {"N": "1"}, "status": {"N": str(response.status)}},
        ConditionExpression="attribute_not_exists(pk)",
    )
    await dynamodb.update_item(
        **delivery,
        UpdateExpression="SET #state = :done, attempts = :one, tries = :one REMOVE holder, due_shard, due_key",
        ConditionExpression="holder = :holder",
        ExpressionAttributeNames={"#state": "state"},
        ExpressionAttributeValues={":done": {"S": "delivered"}, ":one": {"N": "1"}, ":holder": {"S": holder}},
    )


async def poll_queue(sqs: Any, dynamodb: Any, http: Any) -> None:
    url = os.environ["JOBSPINE_QUEUE_URL_PREFIX"] + "webhooks"
    while True:
        received = await sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=1)
        if messages := received.get("Messages"):
            await asyncio.gather(
                *(deliver_event(dynamodb, http, **json.loads(message["Body"])) for message in messages)
            )
            entries = [
                {"Id": str(index), "ReceiptHandle": message["ReceiptHandle"]} for index, message in enumerate(messages)
            ]
            await sqs.delete_message_batch(QueueUrl=url, Entries=entries)


async def main() -> None:
    session, pool = get_session(), AioConfig(max_pool_connections=POLLER_COUNT * 20)
    async with (
        session.create_client("sqs", config=pool) as sqs,
        session.create_client("dynamodb", config=pool) as dynamodb,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        print("ready", flush=True)
        await asyncio.gather(*(poll_queue(sqs, dynamodb, http) for _ in range(POLLER_COUNT)))


if __name__ == "__main__":
    asyncio.run(main())
