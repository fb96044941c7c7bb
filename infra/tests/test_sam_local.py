"""The built functions under `sam local`, with the sample events, against the stores of `jobspine dev`."""

import http.client
import json
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

import pytest
import runtime_emulator
from docker_network import create_network, expose_loopback_services, run_docker
from mock_server import start_mock_server
from operator_cli import Cli, start_dev_services
from processes import ROOT, find_free_port, is_listening, run_command, run_in_background
from relay import start_relay

CONFIG = """
[job_types.generation]
schemas = { "1" = { type = "object" } }
steps = [{ name = "shout", value = "input.prompt | upper" }]
"""


@pytest.fixture(scope="module")
def cli(binaries: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cli]:
    with start_dev_services(binaries / "jobspine", tmp_path_factory.mktemp("dev"), CONFIG) as cli:
        yield cli


@pytest.fixture(scope="module")
def image() -> str:
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True, check=False).returncode:
        pytest.skip("there is no Docker engine, so `sam local` was not run")
    subprocess.run([ROOT / "infra/sam-local/base-image"], check=True)
    return "jobspine-lambda-base"


@pytest.fixture
def sam_local(build: Path, image: str) -> Iterator[list[str]]:
    """Yields arguments for run.py, and fails the test if run.py leaves a Docker network behind."""

    def list_networks() -> set[str]:
        return set(run_docker("network", "ls", "--quiet", "--filter", "name=jobspine-sam-local-").split())

    networks_before = list_networks()
    yield ["--build-dir", str(build), "--invoke-image", image, "--skip-pull-image"]
    assert list_networks() <= networks_before


def build_command(*args: str) -> list[str]:
    return [sys.executable, str(ROOT / "infra/sam-local/run.py"), *args]


def assert_job_completes(cli: Cli, invoke: Callable[[str, str, str], Any]) -> None:
    accepted = invoke("GateFunction", "submit-job", "")
    assert accepted["statusCode"] == 202
    job_id = json.loads(accepted["body"])["job_id"]
    assert cli.run_json("jobs", "show", job_id)["status"] == "queued"
    assert invoke("WorkerFunction", "job-ticket", job_id) == {"batchItemFailures": []}
    job = invoke("GateFunction", "get-job", job_id)["body"]
    claims = cli.run_json("verify", "-", "--jwks", f"{cli.env['JOBSPINE_URL']}/.well-known/jwks.json", stdin=job)
    assert claims["result"] == "SAY HELLO."
    assert invoke("SchedulerFunction", "tick", "") is None


def test_job_completes_with_sam_local_invoke(sam_local: list[str], cli: Cli) -> None:
    def invoke(function: str, event: str, job_id: str) -> Any:
        arguments = build_command("invoke", function, "--event", str(ROOT / f"infra/events/{event}.json"), *sam_local)
        return json.loads(run_command(arguments, cli.env | {"JOB_ID": job_id}, cli.working_directory))

    assert_job_completes(cli, invoke)


def test_job_completes_with_standalone_runtime_emulator(build: Path, cli: Cli) -> None:
    """Covers the functions on machines where SAM cannot use a Docker engine."""

    def invoke(function: str, event: str, job_id: str) -> Any:
        text = runtime_emulator.load_sample_event(event, cli.env | {"JOB_ID": job_id})
        return runtime_emulator.invoke(build / function / "bootstrap", text, cli.env, cli.working_directory)

    assert_job_completes(cli, invoke)


def test_start_api_serves_both_apis(sam_local: list[str], cli: Cli) -> None:
    port = find_free_port()
    arguments = build_command("start-api", "--port", str(port), *sam_local)
    with run_in_background(arguments, cli.env, cli.working_directory / "start-api.log", lambda: is_listening(port)):
        for path, key in (("/v1/jobs", "JOBSPINE_KEY"), ("/admin/v1/tenants", "JOBSPINE_ADMIN_KEY")):
            headers = {"authorization": f"Bearer {cli.env[key]}"}
            with urllib.request.urlopen(
                urllib.request.Request(f"http://127.0.0.1:{port}{path}", None, headers)
            ) as response:
                assert "data" in json.load(response)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux assigns all of 127.0.0.0/8 to the loopback interface")
@pytest.mark.parametrize(
    ("peer", "is_allowed"), [("127.0.1.2", True), ("127.0.2.2", False), ("127.0.0.1", False), ("127.0.1.1", False)]
)
def test_relay_forwards_only_for_other_addresses_in_its_subnet(peer: str, is_allowed: bool) -> None:
    gateway, subnet = IPv4Address("127.0.1.1"), IPv4Network("127.0.1.0/24")
    with (
        start_mock_server() as upstream,
        start_relay(gateway, subnet, int(upstream.url.rpartition(":")[2])) as port,
        closing(http.client.HTTPConnection(str(gateway), port, timeout=10, source_address=(peer, 0))) as connection,
        nullcontext() if is_allowed else pytest.raises(ConnectionError),
    ):
        connection.request("POST", "/relayed", b"{}")
        assert connection.getresponse().status == 200
    assert len(upstream.webhooks) == int(is_allowed)


@pytest.mark.skipif(sys.platform != "linux", reason="the relay is used only with Docker Engine on Linux")
def test_relay_forwards_only_for_containers_on_its_network(image: str, capsys: pytest.CaptureFixture[str]) -> None:
    def send_request(url: str, network: str, path: str) -> None:
        # The image has no HTTP client, so the container runs this machine's bash.
        socket_path = "/dev/tcp/" + url.removeprefix("http://").replace(":", "/")
        script = rf"exec 3<>{socket_path}; printf 'POST {path} HTTP/1.0\r\ncontent-length: 0\r\n\r\n' >&3; read <&3"
        options = ["--rm", "--network", network, "--volume", "/usr:/usr:ro"]
        subprocess.run(["docker", "run", *options, image, "/usr/bin/bash", "-c", script], timeout=60, check=False)

    with (
        start_mock_server() as upstream,
        create_network() as function_network,
        create_network() as other_network,
        expose_loopback_services({"URL": upstream.url}, function_network) as variables,
    ):
        for network, path in ((function_network, "/function"), ("bridge", "/default"), (other_network, "/other")):
            send_request(variables["URL"], network, path)
    assert [path for path, _, _ in upstream.webhooks] == ["/function"]
    assert capsys.readouterr().err.count("relay rejected a connection") == 2
