"""Programs written against a release keep working, and what they stored keeps opening."""

import base64
import dataclasses
import inspect
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsample as js
from tests.released import client, client_0_2, client_0_3


def recorded(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())


SUFFIXES = {client: "", client_0_2: "_0_2", client_0_3: "_0_3"}
RESULTS = {release: recorded(f"client{suffix}") for release, suffix in SUFFIXES.items()}
PICKLES = {release: recorded(f"pickles{suffix}") for release, suffix in SUFFIXES.items()}
each_release = pytest.mark.parametrize("release", SUFFIXES, ids=["0.1", "0.2", "0.3"])


def opened(release):
    return {name: pickle.loads(base64.b64decode(text)) for name, text in PICKLES[release].items()}


@pytest.mark.parametrize("part", client.PARTS)
def test_the_client_gets_its_results(part):
    assert part() == RESULTS[client][part.__name__]


@pytest.mark.slow
@pytest.mark.parametrize("part", client_0_2.PARTS + client_0_3.PARTS)
def test_the_client_of_the_pool_and_of_rollouts_gets_its_results(part):
    assert part() == RESULTS[inspect.getmodule(part)][part.__name__]


@each_release
def test_a_pickle_opens_whole_with_new_fields_at_their_defaults(release):
    made_today = release.stored_objects()
    for name, old in opened(release).items():
        for field in dataclasses.fields(made_today[name]):
            if not field.name.endswith("processors"):
                assert getattr(old, field.name) == getattr(made_today[name], field.name), (name, field.name)
        assert old.clone() == old, name


@each_release
def test_pickled_processors_draw_the_same_tokens_and_can_be_pickled_again(release):
    again = pickle.loads(pickle.dumps(opened(release)))
    assert release.tokens_of(opened(release)) == release.tokens_of(again) == RESULTS[release]["stored"]


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("jaxsample"):
            assert module in ("jaxsample", "jaxsample.processors") and name in sys.modules[module].__all__
        return super().find_class(module, name)


@each_release
def test_a_new_pickle_names_only_public_objects(release):
    for objects in (release.stored_objects(), opened(release)):
        again = PublicOnly(io.BytesIO(pickle.dumps(objects))).load()
        assert all(hash(again[name]) == hash(old) for name, old in objects.items() if name != "config")


def test_every_export_of_the_releases_is_found_by_its_old_name():
    for module, names in recorded("exports").items():
        for name in names.split():
            today = getattr(js, name, None) or getattr(js.processors, name)
            assert pickle.loads(f"c{module}\n{name}\n.".encode()) is today


@pytest.mark.slow
def test_a_pickle_opens_in_a_process_that_has_not_imported_the_package():
    program = r"import pickle; print(pickle.loads(b'cjaxsample._processors.filters\nTopK\n.'))"
    assert "jaxsample.processors.TopK" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_no_released_name_hides_a_module_of_today():
    root = Path(js.__file__).parents[1]
    stand_ins = [name for name, module in sys.modules.items() if getattr(module, "__spec__", 1) is None]
    paths = [root.joinpath(*name.split(".")) for name in stand_ins if name.startswith("jaxsample.")]
    assert paths
    assert [path for path in paths if path.with_suffix(".py").exists() or any(path.glob("*.py"))] == []


class Rules:
    """A mutable object, which release 0.1 took inside a frozen one."""


@dataclasses.dataclass(frozen=True)
class Follow:
    rules: Rules

    def __call__(self, output, logits):
        return logits


def test_a_stored_chain_that_holds_a_mutable_object_opens_and_is_refused_when_used():
    chain = pickle.loads(base64.b64decode(recorded("mutable_chain")))
    params = js.SamplingParams(seed=0, logits_processors=[chain])
    with pytest.raises(js.ParameterError, match="mutable Rules"):
        js.compile_params([params], js.SamplerConfig(vocab_size=3))
    with pytest.raises(js.ParameterError, match="mutable Rules"):
        chain(None, None, [0.0, 0.0, 0.0])


@pytest.mark.parametrize("release", [client_0_2, client_0_3], ids=["0.2", "0.3"])
def test_stored_json_opens_whole(release):
    texts = recorded(f"stored{SUFFIXES[release]}")
    assert {
        name: js.SamplingParams.from_json(text) for name, text in texts.items()
    } == release.stored_params()
