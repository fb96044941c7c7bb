"""AWS's list prices in us-east-1, January 2027, in USD per million units."""

from .proxy import Call

GB_SECONDS = 13.3334  # Lambda on arm64
INVOCATIONS = 0.20
API_REQUESTS = 1.00
WRITE_UNITS = 0.625
READ_UNITS = 0.125
S3_PUTS = 5.00
S3_GETS = 0.40
SQS_REQUESTS = 0.40 + 0.10  # Messages use the tenant as their group id, which adds the fair-queue charge.
SECRET_READS = 5.00
SCHEDULER_TICKS = 1.00


def get_call_price(call: Call) -> float:
    match call.service:
        case "DYNAMODB":
            return call.read_units * READ_UNITS + (call.write_units + call.index_write_units) * WRITE_UNITS
        case "S3":
            return S3_PUTS if call.operation in ("PutObject", "ListObjects") else S3_GETS
        case "SQS":
            return SQS_REQUESTS
        case _:
            return SECRET_READS
