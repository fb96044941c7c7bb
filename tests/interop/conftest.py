import os
import signal
import uuid

import pytest
from harness import BINARY, CONFIG, MockServer, Stack, Tenant, Terminal, handle_chat_completion


def pytest_configure():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # A shell starts background jobs with SIGINT ignored. Children inherit that, but not a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not BINARY.is_file():
        raise pytest.UsageError(f"{BINARY} does not exist; run `cargo build`, or set JOBSPINE_BIN")


@pytest.fixture(scope="session")
def provider():
    with MockServer(handle_chat_completion) as server:
        yield server


@pytest.fixture(scope="session")
def config(provider):
    return CONFIG.replace("PROVIDER", provider.url)


@pytest.fixture(scope="session")
def stack(config, tmp_path_factory):
    """Shared by most tests, each of which uses its own tenant."""
    directory = tmp_path_factory.mktemp("stack")
    (directory / "jobspine.toml").write_text(config)
    with Stack(directory, "--allow-private-webhooks") as running_stack:
        yield running_stack


@pytest.fixture
def new_tenant(stack, tmp_path):
    return lambda **options: Tenant(stack, f"t{uuid.uuid4().hex[:12]}", tmp_path, **options)


@pytest.fixture
def tenant(new_tenant):
    return new_tenant()


@pytest.fixture
def terminal(tmp_path):
    return Terminal(tmp_path)


@pytest.fixture
def project(tmp_path, config):
    """A terminal in a directory that has a configuration and no stack yet."""
    (tmp_path / "jobspine.toml").write_text(config)
    return Terminal(tmp_path)


@pytest.fixture
def receiver():
    with MockServer(lambda _: (200, {})) as server:
        yield server
