"""Prices an order for the job's `http` step. Usage: QUOTE_TOKEN=... python3 service.py [PORT]"""

import hmac
import json
import os
import sys
from decimal import Decimal
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TypedDict

PRICES = {"chair": Decimal("49.50"), "desk": Decimal("210.00"), "lamp": Decimal("18.25")}
MAX_BODY_BYTES = 64 * 1024


class Quote(TypedDict):
    available: bool
    total_usd: str | None


def quote_order(order: object) -> Quote:
    match order:
        case {"product": str(product), "quantity": int(quantity)} if quantity > 0:
            price = PRICES.get(product.strip().lower().removesuffix("s"))
            return {"available": price is not None, "total_usd": None if price is None else str(price * quantity)}
    raise ValueError("expected a product and a positive quantity")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        expected = f"Bearer {os.environ['QUOTE_TOKEN']}"
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected.encode()):
            return self.send_json(HTTPStatus.UNAUTHORIZED, {"error": "invalid bearer token"})
        if self.path != "/quote":
            return self.send_json(HTTPStatus.NOT_FOUND, {"error": "no such route"})
        try:
            length = int(self.headers.get("Content-Length", "0"))
            if not 0 < length <= MAX_BODY_BYTES:
                raise ValueError(f"Content-Length must be between 1 and {MAX_BODY_BYTES}, got {length}")
            # A quote has no side effects. A service with side effects would store its response by Idempotency-Key.
            self.send_json(HTTPStatus.OK, quote_order(json.loads(self.rfile.read(length))))
        except ValueError as error:
            # A 422 fails the job immediately; a 5xx would be retried.
            self.send_json(HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(error)})

    def send_json(self, status: HTTPStatus, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    if not os.environ.get("QUOTE_TOKEN"):
        sys.exit("Set QUOTE_TOKEN to the token that the job sends.")
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if len(sys.argv) > 1 else 8091), Handler)
    print(f"Listening on http://127.0.0.1:{server.server_port}", file=sys.stderr)
    server.serve_forever()
