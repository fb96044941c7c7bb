"""Makes a loopback port reachable at another address of this machine, for the peers in one subnet."""

import socket
import socketserver
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv4Network


def copy_stream(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


@contextmanager
def start_relay(address: IPv4Address, allowed_subnet: IPv4Network, upstream_port: int) -> Iterator[int]:
    """Forwards a free port on `address` to loopback `upstream_port`. Yields the listening port.

    Linux accepts a connection to `address` on every interface, so the relay also requires a peer in `allowed_subnet`.
    It rejects `address` itself, which is the source address of a connection that this machine proxies or masquerades.
    """

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            peer = IPv4Address(self.client_address[0])
            if peer == address or peer not in allowed_subnet:
                print(f"relay rejected a connection from {peer}: not a container in {allowed_subnet}", file=sys.stderr)
                return
            with socket.create_connection(("127.0.0.1", upstream_port)) as upstream:
                threading.Thread(target=copy_stream, args=(self.request, upstream), daemon=True).start()
                copy_stream(upstream, self.request)

    with socketserver.ThreadingTCPServer((str(address), 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
