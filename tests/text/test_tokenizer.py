import copy
import errno
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

import jaxsample as js
from jaxsample._core.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from jaxsample._tokenizer.tokenizer import Tokenizer, load_tokenizer
from jaxsample.demo import load_model
from tests.text.helpers import allowed, byte_level, sentencepiece, stream

HELLO = [{"role": "user", "content": "Hi {{ 1 + 1 }}"}]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer.json").write_text(sentencepiece().backend.to_str(), "utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}, "bos_token": "<s>"}')
    return tmp_path


def test_a_hub_model_gives_its_ids_and_chat_prompt():
    tokenizer = byte_level()
    assert (tokenizer.vocab_size, tokenizer.eos_token_ids) == (49152, (2,))
    assert tokenizer.decode(tokenizer.encode("naïve 😀")) == "naïve 😀"
    assert tokenizer.apply_chat_template(HELLO).endswith(
        "user\nHi {{ 1 + 1 }}<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_generation_config_adds_eos_ids_and_on_request_defaults(folder, encoding):
    text = json.dumps({"eos_token_id": [7, 2], "temperature": 0.6}, indent=2).replace("\n", "\r\n")
    (folder / "generation_config.json").write_bytes(text.encode(encoding))
    tokenizer = load_tokenizer(folder)
    assert tokenizer.eos_token_ids == (2, 7)
    assert SamplingParams.from_request({}, generation_config=tokenizer.generation_config).temperature == 0.6


def test_without_a_generation_config_the_model_config_gives_the_eos_ids(folder):
    (folder / "config.json").write_text('{"eos_token_id": 7}')
    assert load_tokenizer(folder).eos_token_ids == (2, 7)


def test_saved_truncation_does_not_cut_prompts(folder):
    backend = load_tokenizer(folder).backend
    backend.enable_truncation(2)
    backend.save(str(folder / "tokenizer.json"))
    assert len(load_tokenizer(folder).encode("a a a a")) == 4


def test_a_template_file_gets_the_special_tokens_and_plain_json(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ tools | tojson }}")
    assert load_tokenizer(folder).apply_chat_template(HELLO, tools=["<é>"]) == '<s>["<é>"]'


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.pop() }}", "unsafe"),
        ("", "is missing"),
    ],
)
def test_a_template_that_fails_says_why(folder, template, reason):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ParameterError, match=reason):
        load_tokenizer(folder).apply_chat_template(HELLO)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("tokenizer.json", "{}", "no readable tokenizer.json"),
        ("tokenizer.json", json.dumps({"version": "9\n" * 9999}), "^[^\n]{,400}$"),
        ("chat_template.jinja", "café", "chat_template.jinja.*not UTF-8"),
        ("generation_config.json", '{"eos_token_id": 2,}', "generation_config.*not valid JSON.*line 1"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "generation_config.eos_token_id"),
    ],
)
def test_a_broken_file_is_named(folder, name, text, reason):
    (folder / name).write_text(text, "latin-1")
    with pytest.raises(ParameterError, match=reason):
        load_tokenizer(folder)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_file_that_cannot_be_opened_is_named(folder, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).mkdir()
    with pytest.raises(ParameterError, match=f"{name}.*cannot be read"):
        load_tokenizer(folder)


def test_more_templates_are_read_from_their_folder(folder):
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("with tools")
    render = load_tokenizer(folder).apply_chat_template
    assert (render(HELLO), render(HELLO, tools=[{}])) == ("plain", "with tools")


@pytest.mark.parametrize(
    ("around", "text", "tokens"),
    [
        ("<s> $A", "a", "<s> ▁a"),
        ("<s> $A", "<s>a", "<s> ▁a"),
        ("<s> $A", "\n<s>a", "▁ <0x0A> <s> ▁a"),
        ("<s> $A", "a<s>", "<s> ▁a <s>"),
        ("<s> $A", "", "<s>"),
        ("<s> $A </s>", "<s>a", "<s> ▁a"),
        ("<s> $A </s>", "a</s>", "<s> ▁a </s>"),
        ("<s> </s> $A", "<s></s>a", "<s> </s> ▁a"),
    ],
)
def test_special_tokens_that_a_text_has_are_not_added_again(around, text, tokens):
    backend = copy.deepcopy(sentencepiece().backend)
    backend.post_processor = TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    assert " ".join(map(backend.id_to_token, Tokenizer(backend).encode(text))) == tokens
    for add in (True, False):
        assert Tokenizer(backend).encode(text, add) == backend.encode(text, add_special_tokens=add).ids


@pytest.mark.parametrize(
    "wrap", [lambda backend: backend, Tokenizer, lambda backend: SimpleNamespace(backend_tokenizer=backend)]
)
def test_a_callers_padding_and_truncation_have_no_effect_and_stay_on(wrap):
    def results(tokenizer):
        config = js.SamplerConfig(vocab_size=sentencepiece().vocab_size, eos_token_ids=[2])
        constrained = stream(config, [1], tokenizer, structured_outputs={"choice": ["cat a b"]})
        return (
            stream(config, [1], tokenizer, bad_words=["a", "a cat a b"]).params.bad_words_token_ids,
            allowed(constrained, config),
            js.detect_watermark("a cat a b.", js.WatermarkConfig(key=1), tokenizer=tokenizer),
        )

    backend = copy.deepcopy(sentencepiece().backend)
    backend.enable_padding(length=9, direction="left")
    backend.enable_truncation(2)
    before = backend.to_str()
    assert results(wrap(backend)) == results(sentencepiece())
    assert Tokenizer(backend).encode("a cat a") == sentencepiece().encode("a cat a")
    assert backend.to_str() == before


@pytest.mark.parametrize("pads", [False, True])
def test_a_token_that_is_added_later_is_seen(pads):
    backend = copy.deepcopy(sentencepiece().backend)
    if pads:
        backend.enable_padding()
    new = backend.get_vocab_size()
    assert stream(prompt=[260], tokenizer=backend).push([260, new]).outputs[0].text == "a"
    backend.add_tokens(["<new>"])
    assert stream(prompt=[260], tokenizer=backend).push([260, new]).outputs[0].text.endswith("<new>")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_download_that_cannot_be_saved_blames_the_disk(monkeypatch, code):
    def fail(*args, **kwargs):
        raise RuntimeError("The download failed") from OSError(code, os.strerror(code))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(ParameterError, match=f"could not be saved to disk: {os.strerror(code)}"):
        load_tokenizer("some/model")


def test_an_unknown_model_gets_one_line(monkeypatch):
    def not_found(*args, **kwargs):
        raise OSError("404\nwith many lines")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)
    with pytest.raises(ParameterError, match=r"^model='nobody/nothing' is not a folder[^\n]*$"):
        load_tokenizer("nobody/nothing")


@pytest.mark.parametrize(
    "wrap", [lambda backend: backend, lambda backend: SimpleNamespace(backend_tokenizer=backend)]
)
def test_a_bare_tokenizer_or_one_shaped_like_that_of_transformers_works_too(wrap):
    s = stream(tokenizer=wrap(byte_level().backend), bad_words=["cat"])
    assert (s.params.bad_words_token_ids, s.push(253).outputs[0].text) == ([[9786], [2644]], " a")


@pytest.mark.slow
def test_without_the_extras_a_stream_of_ids_works_and_the_rest_says_what_to_install():
    script = """
import sys
sys.modules.update(dict.fromkeys(["tokenizers", "huggingface_hub", "llguidance", "jinja2"]))
from jaxsample._streams.masks import RequestStream, SamplerConfig, grammar_mask
from jaxsample._streams.stream import SamplingParams
from jaxsample._tokenizer.tokenizer import load_tokenizer
config = SamplerConfig(vocab_size=8)
stream = RequestStream(SamplingParams(detokenize=False), config, [1])
print(stream.push(3).outputs[0].token_ids, grammar_mask([stream], config))
load_tokenizer("any")
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "[3] [[-1]]\n"
    assert run.stderr.endswith("pip install 'jaxsample[text]'\n")


@pytest.mark.parametrize(
    ("config", "in_map", "expected"),
    [
        ({}, "<s>", (1,)),
        ({}, {"content": "<s>", "lstrip": False}, (1,)),
        ({}, None, ()),
        ({"added_tokens_decoder": {}}, "<s>", (2,)),
    ],
)
def test_the_map_of_special_tokens_wins_unless_the_config_lists_its_added_tokens(
    folder, config, in_map, expected
):
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"} | config))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": in_map}))
    assert load_tokenizer(folder).eos_token_ids == expected


def test_the_map_does_not_override_a_token_of_the_models_own_kind(folder):
    (folder / "tokenizer_config.json").write_text(
        '{"image_token": "at", "chat_template": "{{ image_token }}"}'
    )
    (folder / "special_tokens_map.json").write_text('{"image_token": "ab"}')
    assert load_tokenizer(folder).apply_chat_template(HELLO) == "at"


def test_tokens_that_only_the_config_declares_are_added(folder):
    new = sentencepiece().vocab_size
    declared = {str(new): {"content": "<end>", "special": True, "normalized": False}}
    config = {
        "eos_token": "<end>",
        "pad_token": "ab",
        "bos_token": "<lost>",
        "added_tokens_decoder": declared,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(folder)
    assert tokenizer.eos_token_ids == (new,) and tokenizer.vocab_size == new + 1
    assert tokenizer.encode("<end>ab") == [new, tokenizer.backend.token_to_id("ab")]


def test_template_files_replace_all_templates_of_the_config(folder):
    templates = [{"name": name, "template": "old {{ tools }}"} for name in ("default", "tool_use")]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    (folder / "chat_template.jinja").write_text("new {{ tools }}")
    assert load_tokenizer(folder).apply_chat_template(HELLO, tools=[{}]) == "new [{}]"


def test_the_eos_ids_may_be_in_the_text_part_of_a_model_config(folder):
    (folder / "config.json").write_text('{"text_config": {"eos_token_id": [7]}}')
    assert load_tokenizer(folder).eos_token_ids == (2, 7)


OPTIONAL = {
    "generation_config.json": '{"top_k": 5}',
    "config.json": '{"eos_token_id": 7}',
    "tokenizer_config.json": '{"eos_token": "</s>"}',
    "special_tokens_map.json": "{}",
    "chat_template.jinja": "Hi",
}


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of some/model in a hub cache, with the hub's client offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    snapshot = tmp_path / "models--some--model" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    for name, text in (OPTIONAL | {"tokenizer.json": sentencepiece().backend.to_str()}).items():
        (snapshot / name).write_text(text, "utf-8")
    return snapshot


@pytest.mark.parametrize("name", OPTIONAL)
def test_offline_a_file_that_is_not_cached_is_named_unless_the_model_is_known_to_lack_it(snapshot, name):
    assert load_tokenizer("some/model").eos_token_ids == (2, 7)
    (snapshot / name).unlink()
    with pytest.raises(ParameterError, match=f"may have {name}, which the cache lacks"):
        load_tokenizer("some/model")
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name
    absent.mkdir(parents=True)
    (absent / name).touch()
    load_tokenizer("some/model")


def test_a_model_that_was_loaded_with_a_connection_loads_without_one(snapshot, monkeypatch):
    (snapshot / "chat_template.jinja").unlink()
    with monkeypatch.context() as online:
        online.setattr(huggingface_hub, "list_repo_files", lambda name, revision: os.listdir(snapshot))
        load_tokenizer("some/model")
    assert load_tokenizer("some/model").eos_token_ids == (2, 7)


def test_offline_a_file_that_would_not_be_read_is_not_needed(snapshot):
    (snapshot / "generation_config.json").write_text('{"eos_token_id": 8}')
    (snapshot / "tokenizer_config.json").write_text('{"added_tokens_decoder": {}}')
    (snapshot / "config.json").unlink()
    (snapshot / "special_tokens_map.json").unlink()
    assert load_tokenizer("some/model").eos_token_ids == (8,)


def test_offline_the_cached_list_of_a_models_files_decides(snapshot):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    (snapshot / "chat_template.jinja").unlink()
    entries = {path.name: trees.TreeCacheEntry(size=1, blob_id="b" * 40) for path in snapshot.iterdir()}
    trees.write_tree_cache(str(snapshot.parents[1]), snapshot.name, entries)
    assert load_tokenizer("some/model").generation_config["top_k"] == 5
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(ParameterError, match=r"may have generation_config\.json, which the cache lacks"):
        load_tokenizer("some/model")


def test_offline_a_further_template_that_the_cache_lacks_is_named(snapshot):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    names = [*os.listdir(snapshot), "additional_chat_templates/tool_use.jinja"]
    entries = dict.fromkeys(names, trees.TreeCacheEntry(size=1, blob_id="b" * 40))
    trees.write_tree_cache(str(snapshot.parents[1]), snapshot.name, entries)
    with pytest.raises(ParameterError, match=r"may have additional_chat_templates/tool_use\.jinja"):
        load_tokenizer("some/model")


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_offline_a_model_does_not_load_without_its_settings(snapshot, name):
    (snapshot / "model.safetensors").touch()
    (snapshot / name).unlink()
    with pytest.raises(ParameterError, match=f"may have {name}, which the cache lacks"):
        load_model("some/model")


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer_config.json",
        "generation_config.json",
        "config.json",
        "chat_template.jinja",
        "additional_chat_templates/rag.jinja",
    ],
)
def test_a_broken_link_does_not_pass_for_a_file_that_the_model_lacks(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../../blobs/0123")
    with pytest.raises(ParameterError, match=f"{os.path.basename(name)}' is a link to a missing file"):
        load_tokenizer(folder)


@pytest.mark.parametrize("form", [list, iter, np.array, jnp.array])
def test_padding_has_no_text(form):
    tokenizer = byte_level()
    assert tokenizer.decode(form([-100, *tokenizer.encode("a cat"), -1, -1])) == "a cat"
