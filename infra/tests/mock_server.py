"""A model provider, a webhook receiver and the target of an `http` step, on one loopback port."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROVIDER_KEY = "sk-mock-provider"
GATEWAY_TOKEN = "mock-gateway-token"
UNFUNDED_MODEL = "gpt-6-sol"
HELD_PROMPT = "hold"


@dataclass
class MockServer:
    url: str = ""
    prompts: list[str] = field(default_factory=list)
    # The `model` of each request to /v1/responses.
    requested_models: list[str] = field(default_factory=list)
    # The Idempotency-Key header of each request to /tickets.
    ticket_keys: list[str] = field(default_factory=list)
    # The path, headers and body of each webhook request.
    webhooks: list[tuple[str, dict[str, str], bytes]] = field(default_factory=list)
    # A call whose prompt starts with HELD_PROMPT gets no response while this is clear.
    calls_released: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def hold_calls(self) -> Iterator[None]:
        self.calls_released.clear()
        try:
            yield
        finally:
            self.calls_released.set()

    def handle_request(self, path: str, headers: dict[str, str], body: bytes) -> tuple[int, object]:
        if path == "/tickets":
            self.ticket_keys.append(headers["idempotency-key"])
            return 200, {"ticket": len(self.ticket_keys)}
        if path not in ("/v1/chat/completions", "/v1/responses"):
            self.webhooks.append((path, headers, body))
            return (503 if path == "/down" else 200), {}
        if headers.get("authorization") != f"Bearer {PROVIDER_KEY}":
            return 401, {"error": {"message": "wrong key"}}
        if path == "/v1/responses":
            return self.handle_responses_request(headers, json.loads(body)["model"])
        prompt = json.loads(body)["messages"][-1]["content"]
        self.prompts.append(prompt)
        if prompt.startswith(HELD_PROMPT):
            self.calls_released.wait()
        if prompt == "refuse":
            return 400, {"error": {"message": "the mock refuses this prompt"}}
        choice = {"message": {"role": "assistant", "content": prompt.upper()}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}

    def handle_responses_request(self, headers: dict[str, str], model: str) -> tuple[int, object]:
        self.requested_models.append(model)
        if headers.get("x-gateway-token") != f"Token {GATEWAY_TOKEN}":
            return 400, {"error": {"message": "wrong x-gateway-token header"}}
        if model == UNFUNDED_MODEL:
            # The message contains the header's secret, which Jobspine must redact.
            return 429, {"error": {"code": "insufficient_quota", "message": f"{GATEWAY_TOKEN} exceeded its quota"}}
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]}
        usage = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 400}, "output_tokens": 200}
        return 200, {"model": f"{model}-2026-12-01", "status": "completed", "output": [message], "usage": usage}


@contextmanager
def start_mock_server() -> Iterator[MockServer]:
    mock = MockServer()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            status, response = mock.handle_request(self.path, headers, self.rfile.read(int(headers["content-length"])))
            body = json.dumps(response).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
