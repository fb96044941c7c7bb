"""A temporary CA. Root certificate loading and TLS handshakes dominate a cold start; plain HTTP would omit them."""

import ssl
import subprocess
from pathlib import Path


def issue_certificates(temp_directory: Path) -> tuple[ssl.SSLContext, dict[str, str]]:
    """Returns a server TLS context, and environment variables that add its CA to a client's system roots."""

    def create_certificate(name: str, *options: str) -> None:
        command = ["openssl", "req", "-x509", "-noenc", "-days", "1", "-newkey", "rsa:2048", "-subj", f"/CN={name}"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*command, *files, *options], cwd=temp_directory, check=True, capture_output=True)

    create_certificate("authority", "-addext", "keyUsage=keyCertSign")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    create_certificate("server", "-CA", "authority.crt", "-CAkey", "authority.key", *extensions)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(temp_directory / "server.crt", temp_directory / "server.key")
    # Use the system CA bundle and ignore SSL_CERT_FILE, so that every run parses the same roots.
    system_bundles = (Path("/etc/ssl/certs/ca-certificates.crt"), Path("/etc/pki/tls/certs/ca-bundle.crt"))
    roots = temp_directory / "roots.pem"
    roots.write_bytes(
        next(bundle for bundle in system_bundles if bundle.exists()).read_bytes()
        + (temp_directory / "authority.crt").read_bytes()
    )
    return context, {"SSL_CERT_FILE": str(roots), "AWS_CA_BUNDLE": str(roots)}
