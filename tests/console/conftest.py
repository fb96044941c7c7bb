"""Fixtures: a stack, a mock server, and a page that fails on any browser error or undeclared query parameter."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

TEST_DIRECTORY = Path(__file__).resolve().parent
ROOT = TEST_DIRECTORY.parent.parent
TIMEOUT_S = 15


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_S} s"
        time.sleep(0.05)
    return value


class MockHandler(BaseHTTPRequestHandler):
    """An OpenAI-compatible provider that echoes its prompt, the target of an `http` step, and a webhook receiver."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/refunds":
            self.server.refund_count += 1
            return self.send_json(200, {"refund_id": f"refund-{self.server.refund_count}"})
        if not self.path.startswith("/v1/"):
            return self.send_json(self.server.webhook_status, {})
        if body["model"] == "mock-retired":
            return self.send_json(404, {"error": {"message": "unknown model", "code": "model_not_found"}})
        prompt = body["messages"][-1]["content"]
        if prompt.startswith("Merge") and prompt.endswith("held"):
            self.server.calls_released.wait()
        if prompt == "Summarise: outage":
            return self.send_json(503, {"error": {"message": "down for repairs"}})
        if self.server.rejection_message and prompt.startswith("Merge"):
            return self.send_json(400, {"error": {"message": self.server.rejection_message}})
        content = '{"spam": "maybe"}' if "response_format" in body else f"The model read: {prompt}"
        response_body = {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}
        if prompt != "Summarise: unmetered":
            response_body["usage"] = {"prompt_tokens": 1001, "completion_tokens": 7}
        if self.server.response_overrides:
            response_body |= self.server.response_overrides.pop(0)
        return self.send_json(200, response_body)

    def send_json(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Stack:
    def __init__(self, env):
        self.url, self.admin_key = env["JOBSPINE_URL"], env["JOBSPINE_ADMIN_KEY"]
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, key, method, path, body=None, idempotency_key=None):
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        if idempotency_key:
            headers["idempotency-key"] = idempotency_key
        data = None if body is None else json.dumps(body).encode()
        try:
            response = self.opener.open(urllib.request.Request(self.url + path, data, headers, method=method))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def call_admin(self, method, path, body=None):
        status, response_body = self.call(self.admin_key, method, f"/admin/v1{path}", body)
        assert status < 300, response_body
        return response_body

    def create_key(self, tenant):
        return self.call_admin("POST", "/keys", {"tenant": tenant})["key"]

    def submit(self, key, job_type, sections, idempotency_key=None, **extra_fields):
        body = {"job_type": job_type, "schema_version": "1", "input": {"sections": sections}, **extra_fields}
        status, response_body = self.call(key, "POST", "/v1/jobs", body, idempotency_key)
        assert status == 202, response_body
        return response_body["job_id"]

    def run_job(self, key, sections, job_type="summary", **extra_fields):
        job_id = self.submit(key, job_type, sections, **extra_fields)
        wait_until(lambda: "completed_at" in self.call_admin("GET", f"/jobs/{job_id}"))
        return job_id


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.rejection_message, server.webhook_status, server.refund_count = None, 200, 0
        # Each item replaces top-level fields of one successful model response, in order.
        server.response_overrides = []
        # The merge step of a job whose last section is "held" gets no response until this is set.
        server.calls_released = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.calls_released.set()
        server.shutdown()


@pytest.fixture
def stack(mock, tmp_path):
    (tmp_path / "jobspine.toml").write_text(
        (TEST_DIRECTORY / "jobspine.toml").read_text().replace("MOCK_URL", mock.url)
    )
    shutil.copy(TEST_DIRECTORY / "summary.schema.json", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    binary = Path(os.environ.get("JOBSPINE_BIN", ROOT / "target/debug/jobspine")).resolve()
    env = tmp_path / ".jobspine/env"
    with subprocess.Popen([binary, "dev", "--port", str(port), "--allow-private-webhooks"], cwd=tmp_path) as process:
        try:
            wait_until(lambda: process.poll() is not None or (env.exists() and "JOBSPINE_ADMIN_KEY" in env.read_text()))
            yield Stack(dict(line.split("=", 1) for line in env.read_text().splitlines()))
        finally:
            process.kill()


@pytest.fixture(scope="session")
def browser():
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium")


def serve_working_copy(context, stack):
    """Serves the console files from disk with the binary's Content-Security-Policy, so that an edit needs no build."""
    policy = context.request.get("/admin").headers["content-security-policy"]

    def serve(route):
        name = route.request.url.partition("/assets/")[2] or "index.html"
        route.fulfill(path=ROOT / "functions/admin/console" / name, headers={"content-security-policy": policy})

    context.route(re.compile(re.escape(stack.url) + "/admin(/assets/.*)?$"), serve)


def find_undeclared_parameters(openapi, requests):
    """Returns `(method, path, name)` for each query parameter in `requests` that its route does not declare."""
    undeclared = []
    for method, url in requests:
        parts = urllib.parse.urlsplit(url)
        declared_names = {
            parameter["name"]
            for template, operations in openapi["paths"].items()
            if re.fullmatch(re.sub("{.*?}", "[^/]+", template), parts.path)
            for parameter in operations.get(method.lower(), {}).get("parameters", [])
            if parameter["in"] == "query"
        }
        sent_names = urllib.parse.parse_qs(parts.query, keep_blank_values=True)
        undeclared += [(method, parts.path, name) for name in sent_names if name not in declared_names]
    return undeclared


@pytest.fixture
def page(browser, stack):
    # A time zone far from UTC exposes any timestamp that is parsed or formatted as local time.
    viewport = {"width": 1440, "height": 900}
    context = browser.new_context(base_url=stack.url, viewport=viewport, timezone_id="Pacific/Auckland")
    context.set_default_timeout(TIMEOUT_S * 1000)
    if os.environ.get("CONSOLE_FROM_DISK"):
        serve_working_copy(context, stack)
    openapi = context.request.get("/admin/v1/openapi.json").json()
    errors, requests = [], []

    def on_console(message):
        # Chromium logs every 4xx, and the tests expect those from the API.
        is_api_client_error = "status of 4" in message.text and re.search(
            "/admin/(v1|session)", message.location["url"]
        )
        if message.type == "error" and not is_api_client_error:
            errors.append(f"{message.text} at {message.location['url']}")

    context.on("console", on_console)
    context.on("weberror", lambda event: errors.append(str(event.error)))
    context.add_init_script("addEventListener('securitypolicyviolation', e => console.error(e.violatedDirective))")
    context.on("request", lambda request: "/admin" in request.url and requests.append((request.method, request.url)))
    page = context.new_page()
    page.on(
        "request",
        lambda request: (
            request.url.startswith(f"{stack.url}/") or errors.append(f"unexpected external request to {request.url}")
        ),
    )
    yield page
    context.close()
    assert not errors
    assert not find_undeclared_parameters(openapi, requests)
