"""Made-up tokens, wherever they enter and however they are printed. Nothing here starts Ray."""

import json
import os
import string
import subprocess
import textwrap
from contextlib import contextmanager
from dataclasses import asdict
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import ConfigError
from orchestrator.cli import main
from orchestrator.config.composer import composer
from orchestrator.config.export import read_standalone, standalone_yaml
from orchestrator.config.grid import build_grid
from orchestrator.config.schema import RaySettings
from orchestrator.host import redaction
from orchestrator.host.patching import updated
from orchestrator.host.redaction import learn, redact
from orchestrator.jobs import parcel

ALPHABETS = ["0123456789abcdef", string.ascii_letters + string.digits]
TOKENS = st.builds(
    lambda prefix, random, alphabet, length: prefix + "".join(random.choices(alphabet, k=length)),
    st.sampled_from(["", "hf_", "sk-"]),
    st.randoms(use_true_random=True),
    st.sampled_from(ALPHABETS),
    st.integers(24, 64),
)
# Each gives the variables and the config.
ENTRANCES = [
    lambda token: ({"HF_TOKEN": token}, {}),
    lambda token: ({"AWS_SECRET_ACCESS_KEY": token}, {}),
    lambda token: ({"DATABASE_URL": f"postgresql://me:{token}@db/x"}, {}),
    lambda token: ({}, {"env": {"WANDB_API_KEY": token}}),
    lambda token: ({}, {"workload": {"logger": {"apiKey": token}}}),
    lambda token: ({}, {"workload": {"token": token}}),
    lambda token: ({}, {"data": {"passwords": {"password": [token]}}}),
    lambda token: ({}, {"data": {"url": f"https://host/a?v=1&token={token}&w=2"}}),
    lambda token: ({}, {"data": {"url": f"https://b.s3.example/a?X-Amz-Signature={token}"}}),
    lambda token: ({}, {"data": {"url": f"https://{token}@host/a.git"}}),
    lambda token: ({}, {"workload": {"command": ["python", "a.py", "--hf-token", token]}}),
    lambda token: ({}, {"workload": {"command": f"python a.py --api_key={token} --x 1"}}),
    lambda token: ({}, {"workload": {"header": f"Authorization: Bearer {token}"}}),
]
EXITS = [
    lambda token, cut: f"401 for {token}.",
    lambda token, cut: f"cut short: {token[:cut]}",
    lambda token, cut: f"{token[-cut:]} is where the log begins",
    lambda token, cut: textwrap.fill(f"wrapped {token}", cut),
    lambda token, cut: json.dumps({"a": [token]}),
    lambda token, cut: f"GET /{quote(token)}/a failed",
]


@contextmanager
def process(variables):
    """As a new one, which has learned no secret yet."""
    with updated(os.environ, variables), updated(redaction._learned, {}):
        yield
    redaction._redactor_for.cache_clear()


def pieces_in(text, token):
    return [token[i : i + 8] for i in range(len(token) - 7) if token[i : i + 8] in text]


def spec_of(*overrides):
    with composer() as source:
        return build_grid(source, overrides).points[0].spec


@settings(max_examples=200)
@given(TOKENS, st.sampled_from(ENTRANCES), st.sampled_from(EXITS), st.integers(10, 23))
def test_no_eight_characters_of_a_token_are_left(token, entrance, printed, cut):
    variables, config = entrance(token)
    with process(variables):
        assert pieces_in(json.dumps(redact(config)), token) == []
        learn(config)
        hidden = redact(printed(token, cut))
        assert pieces_in(hidden, token) == []
        assert redact(hidden) == hidden


def test_ordinary_settings_and_messages_stay():
    config = {
        "workload": {
            "tokens_per_sample": 1024,
            "max_new_tokens": 100000,
            "tokenizer": "meta-llama/Llama-3.1-8B",
            "pad_token": "<|endoftext|>",
            "eos_token_id": 128009,
            "token": True,
            "sort_key": "sequence_length",
            "num_key_value_heads": 8,
            "author": "somebody-else",
            "passes": "forward_backward",
            "url": "ssh://git@host/a.git?ref=main",
            "api_key_file": "/run/keys/wandb",
        },
        "largest": {"key": "workload.seq_len"},
        "plan": {"tokens": 10**12},
        "env": {"TOKENIZERS_PARALLELISM": "false", "NCCL_IB_PKEY": "0x7fff"},
        "error": "KeyError: 'input_ids'; unexpected token: something\n  token = self.next_token()",
    }
    with process({}):
        learn(config)
        assert redact(config) == config


def test_best_yaml_names_the_variable_and_gives_the_same_trial(tmp_path):
    variables = {"HF_TOKEN": "hf_9aB8cD7eF6gH5iJ4", "PLAIN_NAME": "k3J9x2M7q1W5z8R4"}
    with process(variables):
        spec = spec_of(
            "env.HF_TOKEN=${oc.env:HF_TOKEN}",
            "env.MY_API_KEY=${oc.env:PLAIN_NAME}",
            "env.WANDB_API_KEY=0a1b2c3d4e5f6a7b",
            "labels.url='https://host/a?token=${oc.env:HF_TOKEN}&b=1'",
        )
        text = standalone_yaml(asdict(spec), RaySettings())
    (file := tmp_path / "best.yaml").write_text(text)
    assert not any(pieces_in(text, value) for value in [*variables.values(), "0a1b2c3d4e5f6a7b"])
    with process(variables), pytest.raises(ConfigError, match="WANDB_API_KEY"):
        read_standalone(file)
    with process(variables | {"WANDB_API_KEY": "0a1b2c3d4e5f6a7b"}):
        assert read_standalone(file) == spec


@pytest.mark.parametrize(
    "arguments",
    [
        ["env.WANDB_API_KEY=TOKEN", "--cfg=job"],
        ["env.WANDB_API_KEY=TOKEN", "--cfg=all"],
        ["env.WANDB_API_KEY=TOKEN(("],
        ["workload.api_key=TOKEN"],
        ["output=nonsense://me:TOKEN@host/a"],
    ],
)
def test_a_message_does_not_repeat_it(capsys, arguments):
    with process({}):
        main([word.replace("TOKEN", "u7Y6t5R4e3W2q1P0") for word in arguments])
    printed = "".join(capsys.readouterr())
    assert printed
    assert pieces_in(printed, "u7Y6t5R4e3W2q1P0") == []


@given(st.text(string.punctuation + "ab ", max_size=12))
def test_a_jobs_command_holds_no_secret_and_a_shell_restores_it(odd):
    arguments = [f"labels.a={odd}", f"env.MY_PASSWORD=p1Q2r3S4t5{odd}"]
    with process({}):
        learn({"MY_PASSWORD": f"p1Q2r3S4t5{odd}"})  # as checking the grid does
        words, variables = parcel._command_line(arguments)
    assert "p1Q2r3S4t5" not in " ".join(words)
    assert "$" not in "".join(variables.values())
    shell = subprocess.check_output(f"printf '%s\\n' {' '.join(words)}", shell=True, env=variables)
    assert shell.decode().splitlines() == arguments
