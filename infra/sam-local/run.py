#!/usr/bin/env python3
"""Runs `sam local` against the stores of the `jobspine dev` in the current directory.

    run.py invoke GateFunction --event infra/events/submit-job.json
    run.py start-api

Arguments go to `sam local`. In an event, ${NAME} expands to an environment variable or a variable of `jobspine dev`.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from string import Template

from docker_network import create_network, expose_loopback_services

CLIENT_VARIABLE_NAMES = ("JOBSPINE_URL", "JOBSPINE_KEY", "JOBSPINE_ADMIN_KEY")


def declare_variables(template: str, variables: dict[str, str]) -> str:
    """SAM passes a function only the variables that its template declares, so a copy declares those of `dev`."""

    def format_declarations(block: re.Match[str]) -> str:
        return "".join(f"{block[1]}{name}: {json.dumps(value)}\n" for name, value in variables.items())

    # The template's own global variables start with this one, and end where their indentation does.
    text, count = re.subn(r"^( +)JOBSPINE_STACK:.*\n(?:\1.*\n)*", format_declarations, template, flags=re.MULTILINE)
    if count != 1:
        sys.exit(f"expected 1 declaration of JOBSPINE_STACK in the template, found {count}")
    return text


def run_sam(arguments: list[str], built_template: Path, variables: dict[str, str], event: str | None) -> int:
    # Without this, SAM would pass the user's own AWS credentials to the container.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "JOBSPINE_"))}
    env |= {name: value for name, value in variables.items() if name.startswith("AWS_")}

    # Write to the directory of the built template, because its paths are relative.
    with tempfile.NamedTemporaryFile("w", dir=built_template.parent, prefix="local-", suffix=".yaml") as template:
        template.write(declare_variables(built_template.read_text(), variables))
        template.flush()
        command = ["sam", "local", *arguments, "--template", template.name, *(["--event", "-"] if event else [])]
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE if event else None, text=True) as sam:
            # The default action of these signals would exit without removing the Docker network.
            for signal_number in (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ():
                signal.signal(signal_number, lambda *_: sam.terminate())
            # Ctrl-C reaches SAM too, which needs time to remove its containers.
            with suppress(KeyboardInterrupt):
                sam.communicate(event)
            return sam.wait()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, default=".jobspine")
    parser.add_argument("--build-dir", type=Path, default=".aws-sam/build")
    parser.add_argument("-e", "--event", type=Path)
    parser.add_argument(
        "--docker-network", help="an existing network to use; every container on it can access the stores and secrets"
    )
    args, sam_arguments = parser.parse_known_args()
    env_file, built_template = args.data_dir / "env", args.build_dir / "template.yaml"
    for path, command in ((env_file, "jobspine dev --services-only"), (built_template, "sam build")):
        if not path.exists():
            sys.exit(f"{path} is missing; run `{command}` first")

    dev_variables = dict(line.split("=", 1) for line in env_file.read_text().splitlines())
    function_variables = {name: value for name, value in dev_variables.items() if name not in CLIENT_VARIABLE_NAMES}
    event = Template(args.event.read_text()).safe_substitute(os.environ | dev_variables) if args.event else None
    with (
        nullcontext(args.docker_network) if args.docker_network else create_network() as network,
        expose_loopback_services(function_variables, network) as variables,
    ):
        return run_sam([*sam_arguments, "--docker-network", network], built_template, variables, event)


if __name__ == "__main__":
    sys.exit(main())
