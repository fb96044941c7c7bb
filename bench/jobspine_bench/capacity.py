"""Computes DynamoDB capacity units from item sizes and the template's indexes."""

import asyncio
import base64
import contextlib
import json
from collections import defaultdict
from typing import Any

from . import aws, template
from .aws import Item
from .proxy import Call
from .web import Client, Message

# A COUNT query returns no items to measure. This is an upper bound on the size of a keys-only index entry.
COUNTED_ENTRY_BYTES = 200


def _get_value_size(value: dict[str, Any]) -> int:
    ((attribute_type, content),) = value.items()
    match attribute_type:
        case "S":
            return len(content.encode())
        case "N":
            return (len(content.replace(".", "").strip("-0")) + 1) // 2 + 1
        case "B":
            return len(base64.b64decode(content))
        case "SS" | "NS" | "BS":
            return sum(_get_value_size({attribute_type[0]: member}) for member in content)
        case "L":
            return 3 + sum(1 + _get_value_size(member) for member in content)
        case "M":
            return 3 + len(content) + _get_item_size(content)
        case _:
            return 1


def _get_item_size(item: Item) -> int:
    return sum(len(name.encode()) + _get_value_size(value) for name, value in item.items())


def _compute_write_units(*items: Item) -> int:
    return max(1, -(-max(map(_get_item_size, items)) // 1024))


def _compute_read_units(size: int, request: Any) -> float:
    return max(1, -(-size // 4096)) * (1 if request.get("ConsistentRead") else 0.5)


def _project_index_entry(table: Any, index: Any, item: Item) -> Item:
    """Returns the attributes of `item` that `index` projects; empty if `item` lacks a key attribute of `index`."""
    keys, projection = template.get_key_names(index), index["Projection"]
    if not all(key in item for key in keys):
        return {}
    if projection["ProjectionType"] == "ALL":
        return item
    names = (*keys, *template.get_key_names(table), *projection.get("NonKeyAttributes", ()))
    return {name: item[name] for name in names if name in item}


def _compute_index_write_units(table: Any, before: Item, after: Item) -> int:
    units = 0
    for index in table.get("GlobalSecondaryIndexes", ()):
        old, new = _project_index_entry(table, index, before), _project_index_entry(table, index, after)
        if old and new and any(old[key] != new[key] for key in template.get_key_names(index)):
            units += _compute_write_units(old) + _compute_write_units(new)  # A key change is a delete and a put.
        elif old != new:
            units += _compute_write_units(old, new)
    return units


def _compute_request_read_units(operation: str, request: Any, response: Any) -> float:
    match operation:
        case "GetItem":
            return _compute_read_units(_get_item_size(response.get("Item", {})), request)
        case "Query" | "Scan":
            unreturned_count = response["ScannedCount"] - len(items := response.get("Items", ()))
            return _compute_read_units(
                sum(map(_get_item_size, items)) + unreturned_count * COUNTED_ENTRY_BYTES, request
            )
        case "BatchGetItem":
            units = 0.0
            for table, table_request in request["RequestItems"].items():
                found = response["Responses"].get(table, [])
                sizes = [*map(_get_item_size, found), *[0] * (len(table_request["Keys"]) - len(found))]
                units += sum(_compute_read_units(size, table_request) for size in sizes)
            return units
        case _:
            raise NotImplementedError(f"no read-unit formula for DynamoDB operation {operation}")


class CapacityMeter:
    """A `Relay` that records capacity units. It caches each item's last state, so all writes must pass through it."""

    def __init__(self) -> None:
        self._items: dict[tuple[str, str], Item] = {}
        self._locks: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def __call__(self, call: Call, store: Client, request: Message) -> Message:
        if call.service != "DYNAMODB":
            if call.service == "S3":
                call.subject = "".join(request.path.split("/")[3:4])
            elif call.service == "SQS":
                call.subject = request.json()["QueueUrl"].rpartition("/")[2]
            return await store.send(request)
        request_body = request.json()
        if call.operation in ("PutItem", "UpdateItem", "DeleteItem"):
            return await self._meter_write(call, store, request, [request_body])
        if call.operation == "TransactWriteItems":
            return await self._meter_write(
                call, store, request, [write for action in request_body["TransactItems"] for write in action.values()]
            )
        response = await store.send(request)
        call.subject = "/".join(
            request_body.get("RequestItems") or filter(None, map(request_body.get, ("TableName", "IndexName")))
        )
        call.read_units = _compute_request_read_units(call.operation, request_body, response.json())
        return response

    async def _meter_write(self, call: Call, store: Client, request: Message, writes: list[Any]) -> Message:
        item_ids = [_get_item_id(write) for write in writes]
        call.subject = "+".join(sorted({table for table, _ in item_ids}))
        # Serialize writes per item, so that `before` and `after` belong to the same write.
        async with contextlib.AsyncExitStack() as lock_stack:
            for item_id in sorted(item_ids):
                await lock_stack.enter_async_context(self._locks[item_id])
                if item_id not in self._items:
                    self._items[item_id] = await _read_item(store, item_id)
            response = await store.send(request)
            for item_id, write in zip(item_ids, writes, strict=True):
                before = after = self._items[item_id]
                if response.status == 200:
                    returned_item = write.get("ReturnValues") == "ALL_NEW" and response.json()["Attributes"]
                    after = self._items[item_id] = (
                        write.get("Item") or returned_item or await _read_item(store, item_id)
                    )
                # A rejected write is billed too. A transaction doubles the table's units, but not its indexes'.
                factor = 2 if call.operation == "TransactWriteItems" else 1
                call.write_units += factor * _compute_write_units(before, after, write.get("Item", {}))
                call.index_write_units += _compute_index_write_units(template.get_table(item_id[0]), before, after)
        return response


def _get_item_id(write: Any) -> tuple[str, str]:
    item, table = write.get("Key") or write["Item"], write["TableName"]
    return table, json.dumps({name: item[name] for name in template.get_key_names(template.get_table(table))})


async def _read_item(store: Client, item_id: tuple[str, str]) -> Item:
    found = await aws.call_dynamodb(
        store, "GetItem", TableName=item_id[0], Key=json.loads(item_id[1]), ConsistentRead=True
    )
    return dict(found.get("Item", {}))
