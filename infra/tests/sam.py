"""`sam build`, with the real compiler or with binaries that are already built."""

from pathlib import Path

from processes import ROOT, build_isolated_env, run_command

PREBUILT = Path(__file__).parent / "prebuilt"


def build_template(template: Path, temp_directory: Path, binaries: Path | None, *flags: str) -> Path:
    env = build_isolated_env(temp_directory)
    if binaries:
        env["PATH"] = f"{PREBUILT}:{env['PATH']}"
        env |= {"PREBUILT_BINARIES": str(binaries), "CARGO_TARGET_DIR": str(temp_directory / "target")}
    command = ["sam", "build", "--template", str(template), "--base-dir", str(ROOT), *flags]
    run_command(command, env, temp_directory, timeout=3600)
    return temp_directory / ".aws-sam/build"


def write_rust_jobs_template(temp_directory: Path) -> Path:
    """Writes a template with the edit that docs/deploy.md describes for custom Rust handlers."""
    text = (ROOT / "template.yaml").read_text()
    for name in ("worker", "export"):
        edits = {f"CodeUri: functions/{name}": "CodeUri: examples/rust-jobs", f"jobspine-{name}": f"rust-jobs-{name}"}
        for old, new in edits.items():
            assert text.count(old) == 1
            text = text.replace(old, new)
    (temp_directory / "template.yaml").write_text(text)
    return temp_directory / "template.yaml"
