from collections.abc import Iterator
from pathlib import Path

import pytest
import sam
from ministack_server import start_ministack
from mock_server import GATEWAY_TOKEN, PROVIDER_KEY, MockServer, start_mock_server
from operator_cli import Cli
from processes import ROOT
from stack import STACK_NAME, Stack


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--binaries", default=ROOT / "target/debug", help="the directory with jobspine and the example's binaries"
    )
    parser.addoption("--sam-build", help="the output of `sam build`; without it, functions come from --binaries")
    parser.addoption("--compile-example", action="store_true", help="let `sam build` compile examples/rust-jobs")


@pytest.fixture(scope="session")
def binaries(pytestconfig: pytest.Config) -> Path:
    return Path(pytestconfig.getoption("--binaries")).resolve()


@pytest.fixture(scope="session")
def build(pytestconfig: pytest.Config, binaries: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    build_directory = pytestconfig.getoption("--sam-build")
    if build_directory:
        return Path(build_directory).resolve()
    return sam.build_template(ROOT / "template.yaml", tmp_path_factory.mktemp("build"), binaries)


@pytest.fixture(scope="session")
def mock() -> Iterator[MockServer]:
    with start_mock_server() as server:
        yield server


@pytest.fixture(scope="session")
def stack(build: Path, binaries: Path, mock: MockServer, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stack]:
    """Follows docs/deploy.md, from `sam deploy` to a tenant's first key."""
    temp_directory = tmp_path_factory.mktemp("stack")
    config = (Path(__file__).parent / "jobspine.toml").read_text()
    (temp_directory / "jobspine.toml").write_text(config.replace("MOCK_URL", mock.url))
    with start_ministack(temp_directory) as env:
        stack = Stack(Cli(binaries / "jobspine", env, temp_directory))
        stack.deploy(build, export_seconds=2)
        stack.cli("login", "--stack", STACK_NAME, "--url", stack.url)
        stack.cli("secrets", "set", "MOCK_KEY", stdin=PROVIDER_KEY)
        stack.cli("secrets", "set", "GATEWAY_TOKEN", stdin=GATEWAY_TOKEN)
        stack.cli("apply")
        env |= {"JOBSPINE_URL": stack.url, "JOBSPINE_KEY": stack.cli.run_json("keys", "create", "acme")["key"]}
        yield stack
