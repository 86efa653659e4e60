"""Sends random bodies to llama.cpp's server and to `from_request`, and compares the two distributions.

Needs `pip install gguf`, and `llama-server` from `micromamba create -c conda-forge llama.cpp`:

    python -m scripts.check_against_llama_cpp PATH_OF_LLAMA_SERVER [--record]

The server runs a tiny model whose logits are a row of a known table, chosen by the prompt's last token.
`--record` writes the first cases to the file that the tests replay.
"""

import argparse
import contextlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tests.params import llama_cpp_cases as cases

NUM_BODIES, NUM_RECORDED = 600, 40
SIZE = len(cases.TOKENS)
# For each setting, the chance that a body has it, and its values.
SETTINGS: dict[str, tuple[float, list[Any]]] = {
    "temperature": (0.8, [0, 0.4, 0.7, 1.5, 2]),
    "top_k": (0.5, [-1, 3, 8, 20]),
    "top_p": (0.5, [0, 0.6, 0.8, 0.95, 1.5]),
    "min_p": (0.5, [0.02, 0.05, 0.2]),
    "typical_p": (0.25, [0.5, 0.9]),
    "top_n_sigma": (0.2, [-1, 1, 2]),
    "dynatemp_range": (0.2, [0.3, 1]),
    "dynatemp_exponent": (0.2, [0.5, 2]),
    "xtc_probability": (0.25, [1]),
    "xtc_threshold": (0.5, [0.05, 0.2, 0.6]),
    "repeat_penalty": (0.5, [1.1, 1.5]),
    "frequency_penalty": (0.3, [0.2, -0.1]),
    "presence_penalty": (0.3, [0.7]),
    "repeat_last_n": (0.5, [-1, 0, 5, 20]),
    "dry_multiplier": (0.3, [0.8]),
    "dry_base": (0.3, [0, 1.3]),
    "dry_allowed_length": (0.3, [1]),
    "dry_penalty_last_n": (0.2, [0, 40]),
    "mirostat": (0.1, [2]),
    "mirostat_tau": (0.5, [1.5, 2.5]),
    "ignore_eos": (0.2, [True]),
    "logit_bias": (0.3, [[["15", 2], [15, 1]], [[5, 1], [5, 1], [6, False]], {"15": 3, "ab": 2}]),
}
FILTERS = ["top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
# The server's own defaults would fill what a body leaves out.
DEFAULTS_OFF = ["--temp", "1", "--top-k", "0", "--top-p", "1", "--min-p", "0"]


def write_model(path: Path) -> None:
    """One layer that adds nothing, between one-hot embeddings and the table of logits."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(SIZE)
    writer.add_feed_forward_length(SIZE)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-12)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(cases.TOKENS)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[1] * (SIZE - 3)])
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)
    tensors = {"token_embd": np.eye(SIZE), "output_norm": np.full(SIZE, SIZE**-0.5), "output": cases.LOGITS.T}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = np.zeros((SIZE, SIZE))
    tensors |= {f"blk.0.{name}": np.ones(SIZE) for name in ("attn_norm", "ffn_norm")}
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serve(program: str) -> Iterator[str]:
    """Runs the server on a free port of the loopback interface, and gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        write_model(model := Path(folder, "table.gguf"))
        command = [
            program,
            "-m",
            str(model),
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "-t",
            "1",
            "-np",
            "1",
        ]
        with subprocess.Popen([*command, *DEFAULTS_OFF, "--log-disable"]) as server:
            try:
                yield wait_for(server, f"http://127.0.0.1:{port}")
            finally:
                server.terminate()


def wait_for(server: subprocess.Popen, address: str) -> str:
    while server.poll() is None:
        with contextlib.suppress(OSError):
            send(f"{address}/health")
            return address
        time.sleep(0.2)
    sys.exit("llama-server did not start.")


def send(url: str, body: dict[str, Any] | None = None) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, json.dumps(body).encode() if body else None, timeout=60) as reply:
        return json.load(reply)


def random_body(rng: random.Random) -> dict[str, Any]:
    body = {key: rng.choice(values) for key, (chance, values) in SETTINGS.items() if rng.random() < chance}
    if rng.random() < 0.4:
        body["samplers"] = ["penalties", "dry"][rng.randrange(3) :] + rng.sample(FILTERS, rng.randrange(4, 8))
    history = rng.choices(range(3, SIZE), k=rng.choice([20, 90]))
    return body | {"prompt": history + history[5 : 5 + rng.randrange(4)]}  # A repeat, for DRY.


def counts_masked_tokens(body: dict[str, Any]) -> bool:
    """Whether llama.cpp may count masked tokens in typical sampling or dynamic temperature. We never do."""
    has_ban = body.get("ignore_eos") or [6, False] in list(body.get("logit_bias", []))
    has_masked = has_ban or body.get("top_n_sigma", 0) > 0
    return bool(has_masked) and ("typical_p" in body or "dynatemp_range" in body)


def their_distribution(address: str, body: dict[str, Any]) -> dict[str, Any]:
    report = {"n_predict": 1, "n_probs": SIZE, "post_sampling_probs": True, "cache_prompt": False}
    (step,) = send(f"{address}/completion", body | report)["completion_probabilities"]
    kept = dict(sorted((entry["id"], entry["prob"]) for entry in step["top_probs"] if entry["prob"]))
    return {"kept": list(kept), "probabilities": [round(p, 7) for p in kept.values()]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server")
    parser.add_argument("--record", action="store_true")
    flags, rng = parser.parse_args(), random.Random(0)
    drawn = [random_body(rng) for _ in range(NUM_BODIES)]
    bodies = [body for body in drawn if not counts_masked_tokens(body)]
    with serve(flags.server) as address:
        theirs = [{"body": body, **their_distribution(address, body)} for body in bodies]
    agree = list(map(cases.agrees, theirs, cases.our_distributions(bodies)))
    for case in (case for case, is_equal in zip(theirs, agree, strict=True) if not is_equal):
        print("differs:", json.dumps(case["body"] | {"prompt": "..."}))
    print(f"{sum(agree)} of {len(agree)} bodies keep the same tokens, with the same probabilities.")
    print(f"{len(drawn) - len(bodies)} more were left out, since llama.cpp would count masked tokens.")
    if flags.record:
        lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in theirs[:NUM_RECORDED])
        cases.RECORDED.write_text(f"[\n{lines}\n]\n", "utf-8")
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
