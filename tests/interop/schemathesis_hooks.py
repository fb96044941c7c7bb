"""Replaces URLs in generated requests with an unresolvable one, and gives half of the requests existing ids."""

import json
import os
import zlib

import schemathesis

UNRESOLVABLE_URL = "https://hooks.invalid/"
KNOWN_IDS = json.loads(os.environ["KNOWN_IDS"])
KNOWN_FIELDS = {"job_type": "echo", "schema_version": "1", "source": "jobs", "tenant": KNOWN_IDS["tenant"][0]}


def replace_urls(value):
    if isinstance(value, list):
        return [replace_urls(item) for item in value]
    if isinstance(value, dict):
        return {
            name: UNRESOLVABLE_URL if name in ("url", "webhook_url") else replace_urls(item)
            for name, item in value.items()
        }
    return value


@schemathesis.hook
def before_call(context, case, kwargs):
    # Validate the redirect response for an export part, not its target.
    kwargs["allow_redirects"] = False
    case.body = replace_urls(case.body)
    if case.path == "/admin/v1/config" and isinstance(case.body, dict):
        # A generated configuration could contain a URL, and an empty one would remove the job types.
        case.query = {**(case.query or {}), "dry_run": "true"}

    case_hash = zlib.crc32(repr((case.path_parameters, case.query, case.body)).encode())
    if case_hash % 2:
        return
    for name, known_value in KNOWN_IDS.items():
        if name in (case.path_parameters or {}):
            case.path_parameters[name] = known_value[case_hash // 2 % len(known_value)]
    if isinstance(case.body, dict):
        case.body.update({name: known_value for name, known_value in KNOWN_FIELDS.items() if name in case.body})
