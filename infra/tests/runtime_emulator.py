"""Invokes a function in the runtime emulator that ships with SAM, which needs no container."""

import json
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from processes import ROOT, TOOLS, Command, find_free_port, is_listening, run_in_background


def load_sample_event(name: str, variables: Mapping[str, str]) -> str:
    return Template((ROOT / f"infra/events/{name}.json").read_text()).safe_substitute(variables)


def invoke(binary: Path, event: str, env: Mapping[str, str], temp_directory: Path) -> Any:
    (emulator,) = TOOLS.glob("sam/lib/*/site-packages/samcli/local/rapid/aws-lambda-rie-x86_64")
    port = find_free_port()
    command: Command = [
        emulator,
        *("--runtime-interface-emulator-address", f"127.0.0.1:{port}"),
        *("--runtime-api-address", f"127.0.0.1:{find_free_port()}"),
        binary,
    ]
    with run_in_background(command, env, temp_directory / "emulator.log", lambda: is_listening(port)):
        url = f"http://127.0.0.1:{port}/2015-03-31/functions/function/invocations"
        with urllib.request.urlopen(url, event.encode(), timeout=120) as response:
            return json.load(response)
