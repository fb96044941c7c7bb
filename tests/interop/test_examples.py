"""Both examples, configured for another provider as their READMEs describe."""

import json
import re
import shutil

import pytest
from harness import EXTRACTED, ROOT, Terminal, extract_code_blocks, replace_required


def copy_example(name, directory, provider):
    shutil.copytree(ROOT / "examples" / name, directory, dirs_exist_ok=True)
    [model] = extract_code_blocks(f"examples/{name}/README.md", "toml", "[models.")
    model = replace_required(model, "https://api.openai.com", provider.url)
    path = directory / "jobspine.toml"
    config, count = re.subn(r"^\[models\..*?\n\n", model + "\n", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    assert count == 1
    path.write_text(config)
    return Terminal(directory, OPENAI_API_KEY="test", QUOTE_TOKEN="example")


@pytest.mark.parametrize("name", ["summary", "extraction"])
def test_unmodified_example_is_valid(terminal, name):
    terminal.run_jobspine("check", ROOT / "examples" / name / "jobspine.toml")


def test_summary_maps_in_order_and_reduces(tmp_path, provider):
    result = copy_example("summary", tmp_path, provider).run_jobspine("run", "summary", "input.json")
    document = json.loads((tmp_path / "input.json").read_text())
    parts = [f"<{section}>" for section in document["sections"]]
    assert json.loads(result.stdout) == {
        "title": document["title"],
        "summary": "<" + "\n".join(parts) + ">",
        "sections": parts,
    }
    assert "6 calls" in result.stderr
    assert "envelope verified" in result.stderr


@pytest.fixture
def extraction(tmp_path, provider):
    terminal = copy_example("extraction", tmp_path, provider)
    with terminal.start("python", "service.py", "0") as service:
        path, url = tmp_path / "jobspine.toml", service.wait_for_output(r"Listening on (\S+)\n")[1]
        path.write_text(replace_required(path.read_text(), "http://127.0.0.1:8091", url))
        yield terminal


def test_extraction_is_priced_by_the_service(extraction):
    result = extraction.run_jobspine("run", "order", "input.json")
    assert json.loads(result.stdout) == {"order": EXTRACTED, "quote": {"available": True, "total_usd": "594.00"}}
    assert "envelope verified" in result.stderr


def test_wrong_token_fails_the_extraction_without_retry(extraction):
    extraction.env["QUOTE_TOKEN"] = "wrong"
    assert (
        "JOB_STEP_FAILED in step `quote`"
        in extraction.run_jobspine("run", "order", "input.json", expected_exit_code=1).stderr
    )
