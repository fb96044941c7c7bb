"""A client for the tenant and admin APIs, and an envelope verifier."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from .web import Handler, Message, to_bytes

TEXT = ("The quick brown fox jumps over the lazy dog. " * 46)[:2048]


def build_submission(job_type: str, job_input: object = None, **extra_fields: object) -> bytes:
    return to_bytes({"job_type": job_type, "schema_version": "1", "input": job_input or {"text": TEXT}} | extra_fields)


@dataclass
class Api:
    send: Handler
    key: str

    async def request(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Message:
        default_headers = {"authorization": f"Bearer {self.key}", "content-type": "application/json"}
        response = await self.send(
            Message(f"{method} {path} HTTP/1.1", default_headers | (headers or {}), to_bytes(body))
        )
        if response.status >= 400:
            raise RuntimeError(f"{method} {path} returned {response.status}: {response.body[:300]!r}")
        return response

    async def call(self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        return (await self.request(method, path, body, headers)).json()

    async def submit(self, body: bytes) -> str:
        return str((await self.call("POST", "/v1/jobs", body))["job_id"])

    async def wait_for_end(self, job_id: str) -> Any:
        while True:
            job = await self.call("GET", f"/v1/jobs/{job_id}", headers={"prefer": "wait=20"})
            if job["status"] in ("completed", "failed"):
                return job

    async def wait_for_completion(self, job_id: str) -> Any:
        job = await self.wait_for_end(job_id)
        if job["status"] != "completed":
            raise RuntimeError(f"{job_id} failed: {job['failure']}")
        return job


def _decode_base64url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


class Verifier:
    def __init__(self, jwks: Any) -> None:
        self._keys = {
            key["kid"]: Ed25519PublicKey.from_public_bytes(_decode_base64url(key["x"])) for key in jwks["keys"]
        }

    def verify(self, job: Any, expected_result: object) -> None:
        envelope = job["envelope"]
        key = self._keys[json.loads(_decode_base64url(envelope["protected"]))["kid"]]
        key.verify(_decode_base64url(envelope["signature"]), f"{envelope['protected']}.{envelope['payload']}".encode())
        claims = json.loads(_decode_base64url(envelope["payload"]))
        if (claims["job_id"], claims["result"]) != (job["job_id"], expected_result):
            raise RuntimeError(f"the envelope of {job['job_id']} has an unexpected job_id or result")
