import pytest
from harness import BINARY, Terminal
from llama_server import LlamaServer


def pytest_configure():
    if not BINARY.is_file():
        raise pytest.UsageError(f"{BINARY} does not exist; run `cargo build`, or set JOBSPINE_BIN")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("ledger totals")
    for report in terminalreporter.getreports("passed"):
        for _, totals in report.user_properties:
            terminalreporter.line(f"{report.head_line}: {totals}")


@pytest.fixture
def server(tmp_path_factory):
    with LlamaServer(tmp_path_factory.mktemp("server")) as running_server:
        yield running_server


@pytest.fixture
def terminal(tmp_path):
    return Terminal(tmp_path, QUOTE_TOKEN="example")
