"""Gives the containers on one Docker network access to this machine's loopback services."""

import json
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from ipaddress import IPv4Address, IPv4Network

from relay import start_relay


def run_docker(*args: str) -> str:
    return subprocess.check_output(["docker", *args], text=True).strip()


@contextmanager
def create_network() -> Iterator[str]:
    """Yields the name of a new bridge network, and removes the network on exit."""
    name = f"jobspine-sam-local-{secrets.token_hex(6)}"
    run_docker("network", "create", "--driver", "bridge", name)
    try:
        yield name
    finally:
        # Docker cannot remove a network that a running container is connected to.
        for container in json.loads(run_docker("network", "inspect", name))[0]["Containers"]:
            subprocess.run(["docker", "network", "disconnect", "--force", name, container], check=False)
        run_docker("network", "rm", name)


def get_gateway_and_subnet(network: str) -> tuple[IPv4Address, IPv4Network]:
    for config in json.loads(run_docker("network", "inspect", network))[0]["IPAM"]["Config"] or []:
        if ":" not in config["Subnet"]:
            subnet = IPv4Network(config["Subnet"])
            return IPv4Address(config.get("Gateway") or subnet[1]), subnet
    sys.exit(f"Docker network `{network}` has no IPv4 subnet")


@contextmanager
def expose_loopback_services(variables: dict[str, str], network: str) -> Iterator[dict[str, str]]:
    """Yields `variables` with each loopback address replaced by one that a container on `network` can connect to.

    Docker Desktop has a hostname for the host's loopback. With Docker Engine, each port is relayed on the gateway.
    """
    if sys.platform != "linux" or "Docker Desktop" in run_docker("info", "--format", "{{.OperatingSystem}}"):
        yield {name: value.replace("127.0.0.1", "host.docker.internal") for name, value in variables.items()}
        return
    if network == "host":
        yield variables
        return
    gateway, subnet = get_gateway_and_subnet(network)
    with ExitStack() as relays:

        @cache
        def get_relay_address(port: str) -> str:
            return f"{gateway}:{relays.enter_context(start_relay(gateway, subnet, int(port)))}"

        yield {
            name: re.sub(r"127\.0\.0\.1:(\d+)", lambda address: get_relay_address(address[1]), value)
            for name, value in variables.items()
        }
