import io
import json
import os
import re
import signal
import subprocess
import sys

import pytest

import jaxsample as js
from jaxsample._cli import flags
from jaxsample._cli import run as cli
from tests.generation.test_prompts import with_bos
from tests.generation.toy import speller
from tests.params.methods import METHODS

MODEL = speller()


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command line on the toy model. Gives its status, standard output and standard error."""
    load_model = cli.load_model
    monkeypatch.setattr(cli, "load_model", lambda name: MODEL if "SmolLM2" in name else load_model(name))
    monkeypatch.setattr(cli, "load_settings", lambda _: (None, None, MODEL.sampler_config, MODEL.tokenizer))
    return lambda *argv: (cli.run(list(argv)), *capsys.readouterr())


def trace(text):
    return "--params", json.dumps({"trace_decode_token_ids": list(text.encode())}), "--temperature", "0"


def test_flags_are_the_requests_fields_and_the_prompt_gets_the_chat_template(run):
    fields = {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": -7, "max_tokens": 12}
    argv = [word for name, value in fields.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    status, out, err = run("hi", *argv, "-n", "4", "--stop", "ab", "--stop", "h", "--logprobs", "2", "--json")
    params = js.SamplingParams(**fields, n=4, stop=["ab", "h"], logprobs=2)
    assert (status, err) == (0, "")
    assert json.loads(out) == js.generate(MODEL, "Q: hi A:", params)[0].to_dict()


def test_a_picked_seed_is_printed_and_repeats_the_text(run):
    argv = "hi", "--temperature", "2", "--params", '{"min_tokens": 40}'
    status, out, err = run(*argv)
    seed = re.fullmatch(r"jaxsample: repeat this with --seed (\d+)\n", err)[1]
    assert status == 0 and run(*argv, "--seed", seed) == (0, out, "")
    assert run(*argv)[2] != err


def test_text_is_written_as_it_comes(run, monkeypatch):
    pieces = []
    monkeypatch.setattr(cli, "write", pieces.append)
    assert run("hi", "--raw", "--temperature", "0", "--max-tokens", "5") == (0, "\n", "")
    assert pieces == [chr(token) for token in MODEL.greedy(b"hi", 5)]


def test_several_outputs_and_their_scores_are_listed(run):
    _, out, _ = run("hi", "--seed", "1", "-n", "4", "--max-tokens", "2", "--logprobs", "0")
    entry = r"'[a-h]' -\d+\.\d{4}\n"
    assert re.fullmatch(
        rf"(--- output \d \(length, logprob -[\d.]+\)\n..\n--- logprobs\n{entry * 2}){{4}}", out
    )


def test_prompt_scores_and_bare_ids_are_printed(run):
    fields = {"prompt_logprobs": 0, "prompt_logprob_token_ids": [[98]], "detokenize": False, "max_tokens": 2}
    _, out, _ = run("ab", "--raw", "--temperature", "0", "--params", json.dumps(fields))
    ids, value = " ".join(map(str, MODEL.greedy(b"ab", 2))), f"{MODEL.logprobs(b'a')[98]:.4f}"
    assert out == f"{ids}\n--- prompt logprobs\n98 {value}\n--- prompt token id logprobs\n{value}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        '{"model": "m", "guided_regex": "x+", "max_completion_tokens": 1, "min_tokens": "3", "top_k": null}',
        js.SamplingParams(structured_outputs={"regex": "x+"}, min_tokens=3).to_json(),
    ],
)
def test_params_may_be_a_saved_request_under_the_flags(run, tmp_path, document, encoding):
    (tmp_path / "p.json").write_text(document, encoding)
    assert run("hi", "--params", f"@{tmp_path}/p.json", "--max-tokens", "3", "--seed", "0") == (
        0,
        "xxx\n",
        "",
    )


def test_the_models_defaults_apply_only_on_request(run):
    greedy = run("hi", "--temperature", "0")
    assert run("hi", "--seed", "0", "--model-defaults") == greedy != run("hi", "--seed", "0")


def test_a_dash_reads_the_prompt_from_standard_input(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\nb".encode("utf-8-sig"))))
    assert json.loads(run("-", "--raw", "--json", "--seed", "0")[1])["prompt"] == "é\nb"


def test_beam_search_prints_the_best_first(run):
    _, out, _ = run(
        "go", "--raw", "--beam-width", "3", "--max-tokens", "6", "--params", '{"length_penalty": 2}'
    )
    params = js.BeamSearchParams(beam_width=3, max_tokens=6, length_penalty=2)
    assert out.splitlines()[1::2] == [
        output.text for output in js.beam_search(MODEL, "go", params)[0].outputs
    ]


@pytest.mark.slow
def test_drafts_leave_the_text_as_it_was(run):
    argv = "hi", "--seed", "5", "-n", "4", "--params", '{"guided_regex": "[ab]{30}"}'
    assert run(*argv, "--drafts", "3") == run(*argv) == run(*argv, "--draft-model", "SmolLM2")


def test_escape_codes_stay_text(run):
    text = "a\x1b[2J\x9b\x07\r\tb\n"
    assert run("hi", *trace(text))[1] == "a\\x1b[2J\\x9b\\x07\\r\tb\n\n"
    for extra in (["--json"], ["--logprobs", "1"], ["--oops\x1b[2J\n"], ["--model", "\x1b[2J"]):
        _, out, err = run(text, *trace(text), *extra)
        assert (out + err).replace("\n", "").replace("\t", "").isprintable()
    assert json.loads(run("hi", *trace(text), "--json")[1])["outputs"][0]["text"] == text


def test_a_failed_output_keeps_its_text_and_fails_the_command(run):
    fields = '{"guided_regex": "xy", "allowed_token_ids": [120]}'
    assert run("hi", "--seed", "0", "--params", fields) == (
        1,
        "x\n",
        "jaxsample: output 0 failed: ALL_MASKED\n",
    )


@pytest.mark.filterwarnings("always")
def test_a_warning_is_one_line(run):
    assert re.fullmatch(
        "jaxsample: temperature=0.001 was raised.*\n", run("a", "--temperature=.001", "--seed=0")[2]
    )


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "give a prompt"),
        (["hi", "--params", '{"system": "Be brief."}'], "system='Be brief.' would change the prompt"),
        (["hi", "--params", '{"vllm_xargs": {"mood": 1}}'], "none reads it"),
        (["why", "is", "it"], "in quotes"),
        (["hi", "--temper", "1"], "--temper"),
        (["hi", "--top-k", "many"], "--top-k"),
        (["hi", "--top-p", "2"], "top_p=2"),
        (["hi", "--temperature", "nan"], "temperature=nan"),
        (["hi", "--params", "{top_k: 5}"], "not valid JSON"),
        (["hi", "--params", '{"topk": 5}'], "Did you mean top_k"),
        (["hi", "--params", "@missing.json"], "cannot be read"),
        (["hi", "--config", '{"max_logprobs": 1}', "--logprobs", "2"], "limit of 1"),
        (["hi", "--config", '{"colour": 1}'], "colour"),
        (["hi", "--drafts", "-1"], "num_drafts"),
        (["hi", "--beam-width", "0"], "beam_width"),
        (["hi", "--beam-width", "2", "--top-k", "3"], "top_k"),
        (["hi", "--beam-width", "2", "--drafts", "3"], "--drafts"),
        (["hi", "--beam-width", "2", "--draft-model", "SmolLM2"], "--draft-model"),
        (["hi", "--draft-model", "not a model name"], "draft_model"),
        (["hi", "--model", "not a model name"], "not a folder"),
        (["hi", "--model", os.path.dirname(__file__)], "has no config.json"),
        (["hi", "--params", '{"version": 1}', "--model-defaults"], "--model-defaults has no unset field"),
        (["hi", "--params", '{"version": 1}', "--beam-width", "2"], "not a beam search"),
        (["hi", "--params", "@~nobody-at-all/p.json"], "cannot be read"),
        (["hi", "--top-k", "many" * 9999], "--top-k"),
        (["hi", "word" * 9999], "in quotes"),
        (["long " * 10**6], "has 5000006 characters"),
        (["hi", "--self-test"], "no other arguments"),
        (["--report", "--json"], "no other arguments"),
        (["x" * 200], "Shorten the prompt"),
        (["", "--raw"], "is empty"),
        (["caf\udce9"], "UTF-8"),
    ],
)
def test_a_bad_command_gets_one_clear_line(run, argv, cause):
    status, out, err = run(*argv)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err and len(err) < 400


def test_a_missing_extra_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert cli.run(["hi"]) == 2
    assert re.fullmatch(r"jaxsample: .*pip install 'jaxsample\[demo\]'\n", capsys.readouterr().err)


def test_the_self_test_gives_the_status_and_loads_no_model(monkeypatch):
    monkeypatch.setattr(cli._self_test, "main", lambda: 5)
    monkeypatch.setattr(cli, "load_model", None)
    assert cli.run(["--self-test"]) == 5


ENDLESS = """
import runpy, sys
sys.modules.update(dict.fromkeys("tokenizers huggingface_hub safetensors llguidance jinja2 tqdm".split()))
from jaxsample._cli import run, terminal
def endless(flags):
    while True:
        terminal.write("\\u20ac\\n")
run._answer = endless
runpy.run_module("jaxsample", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda child: child.stdout.close(), 141),
        (lambda child: child.send_signal(signal.SIGINT), -signal.SIGINT),
    ],
    ids=["closed pipe", "Ctrl-C"],
)
def test_the_process_ends_quietly_even_without_extras_or_utf8(end, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen([sys.executable, "-c", ENDLESS, "hi"], env=environment, **pipes) as child:
        assert child.stdout.readline() == b"\\u20ac\n"
        end(child)
        assert (child.stderr.read(), child.wait()) == (b"", status)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_gets_one_line():
    with open("/dev/full", "w") as full:
        child = subprocess.run([sys.executable, "-c", ENDLESS, "hi"], stdout=full, stderr=subprocess.PIPE)
    assert (child.returncode, child.stderr) == (
        1,
        b"jaxsample: cannot write the output: No space left on device.\n",
    )


@pytest.mark.parametrize("argv", [["hi"], ["--raw", "hi"], ["--raw", "</s>hi"], ["hi", "--beam-width", "2"]])
def test_a_prompt_has_one_bos(run, monkeypatch, argv):
    monkeypatch.setattr(cli, "load_model", lambda name: with_bos(MODEL))
    ids = json.loads(run(*argv, "--json", "--max-tokens", "1")[1])["prompt_token_ids"]
    assert (ids[0], ids.count(256)) == (256, 1)


@pytest.mark.parametrize("max_tokens", [None, 16])
def test_stored_parameters_are_read_whole(max_tokens):
    params = js.SamplingParams(max_tokens=max_tokens, seed=1)
    assert flags.request(flags.parse(["hi", "--params", params.to_json()]).params) == params


def test_the_order_of_the_filters_and_the_penalties_window_have_flags():
    params = flags.request(
        flags.parse(["hi", "--filter-order", "top_k, min_p", "--penalty-last-n", "8"]).params
    )
    assert (params.filter_order, params.penalty_last_n) == (["top_k", "min_p"], 8)


def test_each_method_has_flags_under_its_own_names_and_those_of_llama_cpp():
    def request(*argv):
        return flags.request(flags.parse(["hi", *argv]).params)

    numbers = {name: value for name, value in METHODS.items() if "breaker" not in name}
    argv = [text for name, value in numbers.items() for text in (f"--{name.replace('_', '-')}", str(value))]
    assert request(*argv) == js.SamplingParams(max_tokens=256, **numbers)
    assert request("--typical", "0.5", "--mirostat-lr", "0.3", "--top-nsigma", "-1") == js.SamplingParams(
        max_tokens=256, typical_p=0.5, mirostat_eta=0.3, top_n_sigma=-1
    )
    assert request("--temp", "0.5", "--repeat-penalty", "1.1") == js.SamplingParams(
        max_tokens=256, temperature=0.5, repetition_penalty=1.1
    )
    breaker = "--dry-sequence-breaker"
    assert request(breaker, r"\n", breaker, "*").dry_sequence_breakers == ["\n", "*"]
    assert request(breaker, "none").dry_sequence_breakers == []

    saved = json.dumps({"typical": 0.2, "options": {"num_predict": 9, "top_k": 3}})
    assert request("--params", saved) == js.SamplingParams(max_tokens=9, top_k=3, typical_p=0.2)
    overridden = request("--params", saved, "--max-tokens", "4", "--top-k", "5", "--typical-p", "0.6")
    assert overridden == js.SamplingParams(max_tokens=4, top_k=5, typical_p=0.6)


@pytest.mark.slow
def test_dry_takes_its_default_breakers_from_the_models_tokenizer(run):
    argv = "hi", "--temperature", "0", "--max-tokens", "20", "--config", '{"pin": ["dry"]}'
    plain, penalised = run(*argv), run(*argv, "--dry-multiplier", "50", "--dry-allowed-length", "0")
    assert plain[0] == penalised[0] == 0 and plain[1] != penalised[1]


def test_a_control_token_in_a_prompt_stays_text_unless_the_prompt_is_raw(run):
    argv = "a</s>", "--json", "--max-tokens", "1"
    assert json.loads(run(*argv)[1])["prompt_token_ids"] == [*b"Q: a</s> A:"]
    assert json.loads(run(*argv, "--raw")[1])["prompt_token_ids"] == [*b"a", 256]


@pytest.mark.parametrize("argv", [[], ["--raw"]], ids=str)
def test_a_huge_prompt_is_refused_before_the_weights_are_read(run, monkeypatch, argv):
    monkeypatch.setattr(cli, "load_model", None)
    status, _, err = run("word " * 3_000_000, *argv)
    assert status == 2 and "Shorten the prompt" in err


def test_a_models_own_limit_on_tokens_wins_over_the_default_but_not_over_a_flag():
    model = {"max_new_tokens": 7}
    assert [flags.request({}).max_tokens, flags.request({}, {"top_k": 5}).max_tokens] == [256, 256]
    assert [flags.request({}, model).max_tokens, flags.request({"max_tokens": 3}, model).max_tokens] == [7, 3]
