"""MiniStack, with IAM enforced."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from processes import TOOLS, build_isolated_env, find_free_port, is_listening, run_command, run_in_background

# By default, Hypercorn closes an HTTP/2 connection after 1,000 requests, which fails every request in flight on it.
_LAUNCHER = """
import hypercorn.config
hypercorn.config.Config.keep_alive_max_requests = 2**30
from ministack.app import main
main()
"""


def create_certificate(temp_directory: Path) -> Path:
    """Creates a self-signed certificate with CA:FALSE, because rustls rejects a CA certificate from a server."""
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost -keyout key.pem -out cert.pem"
    extensions = "-addext subjectAltName=IP:127.0.0.1,DNS:localhost -addext basicConstraints=critical,CA:FALSE"
    run_command(f"{request} {extensions}".split(), build_isolated_env(temp_directory), temp_directory)
    return temp_directory / "cert.pem"


@contextmanager
def start_ministack(temp_directory: Path) -> Iterator[dict[str, str]]:
    """Yields the client environment for MiniStack. It uses TLS, because the bucket policy denies plain HTTP."""
    port, certificate = find_free_port(), str(create_certificate(temp_directory))
    env = build_isolated_env(temp_directory, f"https://127.0.0.1:{port}") | {
        "AWS_CA_BUNDLE": certificate,
        "SSL_CERT_FILE": certificate,
    }
    settings = {
        "AUTH": "true",
        "BIND_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "IOT_MTLS_ENABLED": "0",
        "LAMBDA_EXECUTOR": "local",
        "MINISTACK_SSL_CERT": certificate,
        "MINISTACK_SSL_KEY": str(temp_directory / "key.pem"),
        "SFTP_ENABLED": "0",
        "TMPDIR": str(temp_directory),
        "USE_SSL": "1",
    }
    command: list[str | Path] = [TOOLS / "ministack/bin/python", "-c", _LAUNCHER]
    with run_in_background(command, env | settings, temp_directory / "ministack.log", lambda: is_listening(port)):
        yield env
