"""Installs the peers on first use, in a virtual environment separate from the benchmark's."""

import os
import shutil
import subprocess
from pathlib import Path

from .template import ROOT

TOOLS = ROOT / ".ci/tools/bench"
SCRIPTS = ROOT / "bench/peers"
TEMPORAL_CLI = "temporalio-cli=1.7.0"


def ensure_python() -> Path:
    venv, requirements = TOOLS / "peers", ROOT / "bench/requirements-peers.txt"
    installed, interpreter = venv / "installed.txt", venv / "bin/python"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", ">=3.11", venv], check=True)
        # Precompile bytecode, so that compilation is not included in a peer's cold start.
        sync = ["uv", "pip", "sync", "--quiet", "--compile-bytecode", "--python"]
        subprocess.run([*sync, str(interpreter), str(requirements)], check=True)
        shutil.copy(requirements, installed)
    return interpreter


def ensure_temporal_in_path() -> str:
    prefix = TOOLS / "temporal"
    if not (prefix / "bin/temporal").exists() and not shutil.which("temporal"):
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", TEMPORAL_CLI], check=True)
    return f"{prefix / 'bin'}:{os.environ['PATH']}"
