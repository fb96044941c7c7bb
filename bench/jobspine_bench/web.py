"""Minimal HTTP/1.1. The load generator and mocks share cores with the system under test, so must use little CPU."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit


@dataclass(slots=True)
class Message:
    start_line: str
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""

    @property
    def method(self) -> str:
        return self.start_line.split(" ", 1)[0]

    @property
    def path(self) -> str:
        return self.start_line.split(" ", 2)[1]

    @property
    def status(self) -> int:
        return int(self.start_line.split(" ", 2)[1])

    def json(self) -> Any:
        return json.loads(self.body)

    def encode(self) -> bytes:
        headers, body = self.headers, self.body
        if "transfer-encoding" in headers:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        elif "content-length" not in headers:
            headers = headers | {"content-length": str(len(body))}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"{self.start_line}\r\n{head}\r\n".encode("latin-1") + body


Handler = Callable[[Message], Awaitable[Message]]


def to_bytes(body: object) -> bytes:
    return body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()


def build_response(body: object = None, status: int = 200, headers: dict[str, str] | None = None) -> Message:
    return Message(f"HTTP/1.1 {status} -", {"content-type": "application/json"} | (headers or {}), to_bytes(body))


async def _read_head(reader: asyncio.StreamReader) -> Message:
    start_line, *fields = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    pairs = (text.partition(":") for text in fields)
    return Message(start_line, {name.lower(): value.strip() for name, _, value in pairs})


async def _read_body(reader: asyncio.StreamReader, head: Message) -> bytes:
    if "transfer-encoding" not in head.headers:
        return await reader.readexactly(int(head.headers.get("content-length", 0)))
    chunks = []
    while size := int(await reader.readline(), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    await reader.readline()
    return b"".join(chunks)


async def serve_connection(handler: Handler, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Serves one connection until the client disconnects."""
    with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
        while True:
            request = await _read_head(reader)
            if request.headers.pop("expect", None):
                writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.body = await _read_body(reader, request)
            response = await handler(request)
            if writer.is_closing():
                return
            writer.write(response.encode())


class Client:
    """Keeps a connection for each request in flight."""

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        if address.hostname != "127.0.0.1":
            raise ValueError(f"url must have host 127.0.0.1, got {url}")
        self._port = address.port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(self, request: Message) -> Message:
        while self._idle and (self._idle[-1][0].at_eof() or self._idle[-1][1].is_closing()):
            self._idle.pop()[1].close()
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        request.headers.setdefault("host", f"127.0.0.1:{self._port}")
        try:
            writer.write(request.encode())
            response = await _read_head(reader)
            if request.method != "HEAD":
                response.body = await _read_body(reader, response)
        except BaseException:
            writer.close()
            raise
        self._idle.append((reader, writer))
        return response

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
