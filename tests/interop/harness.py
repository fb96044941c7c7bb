"""A `jobspine dev` to test against, the loopback servers that it calls, and the docs' code blocks."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("JOBSPINE_BIN", ROOT / "target/debug/jobspine")).resolve()
TIMEOUT_S = 30
EXTRACTED = {"customer": "Maria", "product": "chairs", "quantity": 12}

CONFIG = """
[models.mock]
provider = "openai"
model = "mock-1"
base_url = "PROVIDER/v1"
price = { ref = "test", input = "1", output = "2" }

[job_types.generation]
schemas.1 = { type = "object", required = ["prompt"], properties.prompt.type = "string" }
units = "2"

[[job_types.generation.steps]]
name = "answer"
model = "mock"
prompt = "{{ input.prompt }}"
max_tokens = 100

[job_types.echo]
schemas.1 = { type = "object", properties.text.type = "string" }
steps = [{ name = "same", value = "input" }]

[job_types.slow]
schemas.1 = { type = "object" }
steps = [{ name = "nap", sleep = "1h" }]

[job_types.diagnosis]
schemas.1 = { type = "object" }

[export_sources.orders]
table = "orders"
tenant_key = "org_id"
columns = ["id", "placed_on", "total", "quantity", "paid", "note"]

[webhooks]
retry = ["1s", "1s"]
"""


def wait_until(predicate: Callable, description: str):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_S} s waiting for {description}"
        time.sleep(0.05)
    return value


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def extract_code_blocks(document_path: str, language: str, containing: str = "") -> list[str]:
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / document_path).read_text(), re.MULTILINE | re.DOTALL)
    blocks = [block for block in blocks if containing in block]
    assert blocks, f"{document_path} has no {language} block with {containing!r}"
    return blocks


def replace_required(text: str, old: str, new: str) -> str:
    assert old in text
    return text.replace(old, new)


class Terminal:
    """Runs commands in one directory, with no saved login, AWS profile or way to download the embedded model."""

    def __init__(self, directory: Path, **variables: str):
        self.directory = directory
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "NO_COLOR": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "JOBSPINE_MODEL_DIR": str(directory / "no-model"),
            **variables,
        }

    def run(self, *command, stdin: str = "", expected_exit_code: int = 0) -> subprocess.CompletedProcess:
        result = subprocess.run(
            command,
            cwd=self.directory,
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=180,
            check=False,
        )
        assert result.returncode == expected_exit_code, (
            f"{command} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
        )
        return result

    def run_jobspine(self, *arguments, **options) -> subprocess.CompletedProcess:
        return self.run(BINARY, *arguments, **options)

    def run_json(self, *arguments, **options):
        return json.loads(self.run_jobspine(*arguments, "--json", **options).stdout)

    def run_interactively(self, *arguments, typed_text: str, expected_exit_code: int = 0) -> str:
        """Runs jobspine on a pseudo-terminal whose input is `typed_text`, and returns the terminal's output."""
        controller, device = pty.openpty()
        process = subprocess.Popen(
            [BINARY, *arguments], cwd=self.directory, env=self.env, stdin=device, stdout=device, stderr=device
        )
        os.close(device)
        output = b""
        try:
            os.write(controller, typed_text.encode())
            # On Linux, a read fails with EIO once the process has closed the terminal.
            with contextlib.suppress(OSError):
                while select.select([controller], [], [], TIMEOUT_S)[0] and (chunk := os.read(controller, 4096)):
                    output += chunk
            assert process.wait(TIMEOUT_S) == expected_exit_code, output.decode()
        finally:
            process.kill()
            os.close(controller)
        return output.decode()

    def save_login(self, stack: "Stack") -> None:
        """Writes the file that `jobspine login` writes."""
        path = self.directory / ".config/jobspine/login"
        path.parent.mkdir(parents=True)
        path.write_text(f"JOBSPINE_URL={stack.url}\nJOBSPINE_ADMIN_KEY={stack.env['JOBSPINE_ADMIN_KEY']}\n")

    def start(self, *command) -> "BackgroundProcess":
        return BackgroundProcess(self, command)


class BackgroundProcess:
    """A running command whose stdout and stderr are written to one log file."""

    def __init__(self, terminal: Terminal, command):
        self.log = terminal.directory / f"{time.monotonic_ns()}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=terminal.directory, env=terminal.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait_for_output(self, pattern: str) -> re.Match:
        def find_match():
            is_running, text = self.process.poll() is None, self.log.read_text()
            found = re.search(pattern, text)
            assert found or is_running, f"process exited without printing {pattern!r}:\n{text}"
            return found

        return wait_until(find_match, pattern)

    def stop(self, stop_signal: signal.Signals = signal.SIGKILL) -> None:
        self.process.send_signal(stop_signal)
        self.process.wait(TIMEOUT_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Stack:
    """`jobspine dev` on a free port, as a context manager."""

    def __init__(self, directory: Path, *flags: str, **variables: str):
        self.directory, self.flags, self.variables = directory, flags, variables

    def __enter__(self):
        terminal = Terminal(self.directory, **self.variables)
        self.dev = terminal.start(BINARY, "dev", "--port", str(find_free_port()), *self.flags)
        try:
            self.dev.wait_for_output("is ready at")
        except BaseException:
            self.dev.stop()
            raise
        self.env = dict(line.split("=", 1) for line in (self.directory / ".jobspine/env").read_text().splitlines())
        self.url = self.env["JOBSPINE_URL"]
        self.admin = self.create_client(self.env["JOBSPINE_ADMIN_KEY"], "/admin/v1")
        return self

    def __exit__(self, *_):
        self.dev.stop()

    def create_client(self, key: str, prefix: str) -> httpx.Client:
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.Client(base_url=self.url + prefix, headers=headers, timeout=TIMEOUT_S, trust_env=False)


class Tenant:
    def __init__(self, stack: Stack, name: str, directory: Path, signed: bool = False, **limits):
        self.stack, self.name = stack, name
        if limits:
            stack.admin.put(f"/tenants/{name}", json=limits).raise_for_status()
        created_key = stack.admin.post("/keys", json={"tenant": name, "signed": signed}).raise_for_status().json()
        self.key, self.api = created_key["key"], stack.create_client(created_key["key"], "/v1")
        self.key_id = created_key["key_id"]
        variables = {"JOBSPINE_URL": stack.url, "JOBSPINE_KEY": self.key}
        if signed:
            variables["JOBSPINE_ADAPTER_SECRET"] = created_key["adapter_secret"]
        self.terminal = Terminal(directory, **variables)
        self.operator = Terminal(directory, **variables, JOBSPINE_ADMIN_KEY=stack.env["JOBSPINE_ADMIN_KEY"])

    def submit(self, job_type: str, job_input: dict, **fields) -> str:
        body = {"job_type": job_type, "schema_version": "1", "input": job_input, **fields}
        return self.api.post("/jobs", json=body).raise_for_status().json()["job_id"]

    def wait_for_job(self, job_id: str) -> dict:
        return self.api.get(f"/jobs/{job_id}", headers={"Prefer": "wait=20"}).json()

    def list_job_ids(self) -> list[str]:
        return [job["job_id"] for job in self.terminal.run_json("jobs", "list", "--limit", "1000")["data"]]

    def create_endpoint(self, url: str) -> dict:
        return self.api.post("/endpoints", json={"url": url, "topics": ["*"]}).raise_for_status().json()

    def publish_event(self, payload) -> None:
        event = {"tenant": self.name, "topic": "orders.paid", "payload": payload}
        self.stack.admin.post("/events", json=event).raise_for_status()


@dataclass
class RecordedRequest:
    headers: dict[str, str]
    body: bytes
    path: str = "/"


class MockServer:
    """Records each POST, and responds with the status and JSON that `handler` returns."""

    def __init__(self, handler: Callable[[RecordedRequest], tuple[int, object]]):
        self.handler, self.requests = handler, []
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = RecordedRequest(headers, self.rfile.read(int(headers["content-length"])), self.path)
                status, value = server.handler(request)
                server.requests.append(request)
                body = json.dumps(value).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self.http = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.http.server_port}"

    def wait_for_request(self, index: int) -> RecordedRequest:
        wait_until(lambda: len(self.requests) > index, f"request {index}")
        return self.requests[index]

    def __enter__(self):
        threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.http.shutdown()
        self.http.server_close()


def handle_chat_completion(request: RecordedRequest) -> tuple[int, object]:
    """An OpenAI-compatible model that echoes the prompt in angle brackets, or returns EXTRACTED in JSON mode."""
    chat = json.loads(request.body)
    text = json.dumps(EXTRACTED) if "response_format" in chat else f"<{chat['messages'][-1]['content']}>"
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
