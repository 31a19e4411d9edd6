"""An OpenAI client talks to `vllm serve` on loopback."""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import transformers

from .engine import SETTINGS, SMOLLM2

_START_SECONDS = 600


@pytest.fixture
def client() -> Iterator[Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm")), "serve", SMOLLM2]
    for name, value in (SETTINGS | {"host": "127.0.0.1", "port": port}).items():
        words = [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
        command += [f"--{name.replace('_', '-')}", *words]
    variables = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    openai = importlib.import_module("openai")
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(command, env=variables, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(client, openai.APIConnectionError):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(1)
            yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def _answers(client: Any, refusal: type[Exception]) -> bool:
    try:
        client.models.list()
    except refusal:
        return False
    return True


def test_a_chat(client: Any) -> None:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    reply = client.chat.completions.create(
        model=SMOLLM2, messages=messages, temperature=0, max_tokens=20
    )
    chat = transformers.pipeline("text-generation", SMOLLM2, dtype="float32")
    expected = chat(messages, do_sample=False, max_new_tokens=20, return_full_text=False)
    assert reply.choices[0].message.content == expected[0]["generated_text"]
