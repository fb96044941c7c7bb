"""llama.cpp's server on loopback, and the token counts in its metrics and log."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import httpx
from harness import TIMEOUT_S, Terminal, find_free_port, wait_until

MODEL_NAME = "smollm2"


@dataclass(frozen=True)
class Usage:
    call_count: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class LlamaServer:
    """A context manager that runs a new server, whose counters start at zero and whose prompt cache is empty."""

    def __init__(self, directory: Path):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.terminal = Terminal(directory)

    def __enter__(self):
        self.process = self.terminal.start(
            os.environ["LLAMA_SERVER_BIN"],
            *("--model", os.environ["LLAMA_MODEL_PATH"], "--alias", MODEL_NAME),
            *("--host", "127.0.0.1", "--port", str(self.port), "--offline", "--metrics"),
            # Greedy sampling in one slot makes the responses independent of the order in which requests arrive.
            *("--temperature", "0", "--parallel", "1", "--threads", "1"),
        )
        try:
            self.process.wait_for_output("server is listening")
        except BaseException:
            self.process.stop()
            raise
        return self

    def __exit__(self, *_):
        self.process.stop()

    def read_usage(self) -> Usage:
        """Returns the totals of all requests so far, without using any response's `usage`."""
        metrics = httpx.get(f"{self.url}/metrics", timeout=TIMEOUT_S, trust_env=False).raise_for_status().text
        counters = dict(re.findall(r"^llamacpp:(\w+) (\S+)$", metrics, re.MULTILINE))
        evaluated_tokens, output_tokens = int(counters["prompt_tokens_total"]), int(counters["tokens_predicted_total"])

        def read_complete_log():
            log = self.process.log.read_text()
            return log.count("processing task") == log.count("stop processing") and log

        # No metric counts cached tokens. The log has each request's final context length, which is its whole prompt
        # plus its output, except the last output token, which is never evaluated.
        log = wait_until(read_complete_log, "llama-server to log the end of every request")
        context_lengths = [int(length) for length in re.findall(r"stop processing: n_tokens = (\d+)", log)]
        prompt_tokens = sum(context_lengths) + len(context_lengths) - output_tokens
        return Usage(len(context_lengths), prompt_tokens, prompt_tokens - evaluated_tokens, output_tokens)
