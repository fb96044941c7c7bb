"""Real deliveries, checked by the snippets in the receivers' guide."""

import json
import time

import pytest
from harness import RecordedRequest, extract_code_blocks, replace_required, wait_until
from standardwebhooks import Webhook

GUIDE = "docs/webhooks.md"
PAYLOAD = {"note": "Grüße, 世界 🎉", "lines": "one\r\ntwo"}
STANDARD_SNIPPETS = ["standardwebhooks", "node"]
ALL_SNIPPETS = [*STANDARD_SNIPPETS, "topic"]

# Each is appended to a snippet, and calls its `verify` on a delivery from standard input.
PYTHON_CALL = """
import json, sys
delivery = json.load(sys.stdin)
print(json.dumps(verify(delivery["secret"], delivery["headers"], bytes.fromhex(delivery["body"]))))
"""
NODE_CALL = """
const delivery = JSON.parse((await import("node:fs")).readFileSync(0, "utf8"));
console.log(JSON.stringify(verify(delivery.secret, delivery.headers, Buffer.from(delivery.body, "hex"))));
"""
COMMANDS = {
    "standardwebhooks": ["python", "-c", extract_code_blocks(GUIDE, "python", "standardwebhooks")[0] + PYTHON_CALL],
    "topic": ["python", "-c", extract_code_blocks(GUIDE, "python", "x-ultimate")[0] + PYTHON_CALL],
    "node": ["node", "--input-type=module", "-e", extract_code_blocks(GUIDE, "js")[0] + NODE_CALL],
}


class Snippet:
    def __init__(self, terminal, name):
        self.terminal, self.command = terminal, COMMANDS[name]

    def run(self, secret, delivery, expected_exit_code):
        stdin_json = json.dumps({"secret": secret, "headers": delivery.headers, "body": delivery.body.hex()})
        return self.terminal.run(*self.command, stdin=stdin_json, expected_exit_code=expected_exit_code)

    def assert_accepts(self, secret, delivery):
        return json.loads(self.run(secret, delivery, 0).stdout)

    def assert_rejects(self, secret, delivery):
        self.run(secret, delivery, 1)


@pytest.mark.parametrize("name", ALL_SNIPPETS)
def test_snippet_accepts_valid_delivery_and_rejects_tampered_delivery(tenant, receiver, name):
    snippet, secret = Snippet(tenant.terminal, name), tenant.create_endpoint(receiver.url)["secret"]
    tenant.publish_event(PAYLOAD)
    delivery = receiver.wait_for_request(0)
    assert not delivery.body.isascii()
    assert snippet.assert_accepts(secret, delivery) == PAYLOAD
    snippet.assert_rejects(secret, RecordedRequest(delivery.headers, delivery.body + b" "))
    snippet.assert_rejects(secret, RecordedRequest({}, delivery.body))
    snippet.assert_rejects(tenant.api.get("/webhook-secret").json()["secret"], delivery)
    if name == "topic":
        snippet.assert_rejects(
            secret, RecordedRequest({**delivery.headers, "x-ultimate-webhook-topic": "other"}, delivery.body)
        )


@pytest.mark.parametrize(("name", "clock"), [("topic", "time.time()"), ("node", "Date.now() / 1000")])
def test_snippet_rejects_expired_timestamp(tenant, receiver, name, clock):
    snippet, secret = Snippet(tenant.terminal, name), tenant.create_endpoint(receiver.url)["secret"]
    tenant.publish_event(PAYLOAD)
    snippet.command = [*snippet.command[:-1], replace_required(snippet.command[-1], clock, str(time.time() + 360))]
    snippet.assert_rejects(secret, receiver.wait_for_request(0))


@pytest.mark.parametrize("name", ALL_SNIPPETS)
def test_job_notification_is_signed_with_tenant_secret(tenant, receiver, name):
    secret = tenant.api.get("/webhook-secret").json()["secret"]
    job_id = tenant.submit("echo", {}, webhook_url=receiver.url)
    notification = Snippet(tenant.terminal, name).assert_accepts(secret, receiver.wait_for_request(0))
    assert notification == {"job_id": job_id, "status": "completed"}


@pytest.mark.parametrize("name", ALL_SNIPPETS)
def test_rotation_keeps_the_old_secret_for_standard_webhooks_only(tenant, receiver, name):
    snippet, old = Snippet(tenant.terminal, name), tenant.create_endpoint(receiver.url)
    new = tenant.api.post(f"/endpoints/{old['endpoint_id']}/rotate-secret").json()
    assert new["secret"] != old["secret"]
    tenant.publish_event(PAYLOAD)
    assert snippet.assert_accepts(new["secret"], receiver.wait_for_request(0)) == PAYLOAD
    (snippet.assert_accepts if name in STANDARD_SNIPPETS else snippet.assert_rejects)(
        old["secret"], receiver.wait_for_request(0)
    )


def test_retry_keeps_its_id_and_is_signed_again(tenant, receiver):
    receiver.handler = lambda _: (200 if receiver.requests else 503, {})
    secret = tenant.create_endpoint(receiver.url)["secret"]
    tenant.publish_event(PAYLOAD)
    first, second = receiver.wait_for_request(0), receiver.wait_for_request(1)
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert Webhook(secret).verify(second.body, second.headers) == PAYLOAD


def test_guide_endpoint_is_disabled_by_410_and_replays_missed_events(tenant, receiver):
    [curl] = extract_code_blocks(GUIDE, "sh", "curl")
    result = tenant.terminal.run("bash", "-c", replace_required(curl, "https://example.com", receiver.url))
    path = f"/endpoints/{json.loads(result.stdout)['endpoint_id']}"

    receiver.handler = lambda _: (410, {})
    rejected_job_id = tenant.submit("echo", {})
    wait_until(lambda: tenant.api.get(path).json()["status"] == "disabled", "the endpoint to be disabled")
    missed_job_id = tenant.submit("echo", {})
    wait_until(lambda: "X_WEBHOOK_ENDPOINT_DISABLED" in tenant.api.get(f"{path}/attempts").text, "the missed event")
    assert len(receiver.requests) == 1

    receiver.handler = lambda _: (200, {})
    tenant.api.post(f"{path}/enable").raise_for_status()
    assert tenant.terminal.run_json("endpoints", "replay", path.split("/")[-1], "--since", "2020-01-01") == {
        "replayed": 2
    }
    assert {receiver.wait_for_request(index).headers["webhook-id"] for index in (1, 2)} == {
        rejected_job_id,
        missed_job_id,
    }
