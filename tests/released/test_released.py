"""Programs written against a release keep working, and what they stored keeps opening."""

import base64
import dataclasses
import json
import pickle
from pathlib import Path

import pytest

from tests.released import client

RESULTS = json.loads(Path(__file__).with_name("client.json").read_bytes())
PICKLES = json.loads(Path(__file__).with_name("pickles.json").read_bytes())


def opened():
    return {name: pickle.loads(base64.b64decode(text)) for name, text in PICKLES.items()}


@pytest.mark.parametrize("part", client.PARTS)
def test_the_client_gets_its_results(part):
    assert part() == RESULTS[part.__name__]


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_opens_whole_with_new_fields_at_their_defaults(name):
    old, new = opened()[name], client.stored_objects()[name]
    for field in dataclasses.fields(new):
        if not field.name.endswith("processors"):
            assert getattr(old, field.name) == getattr(new, field.name), field.name
    assert old.clone() == old


def test_pickled_processors_draw_the_same_tokens_and_can_be_pickled_again():
    again = pickle.loads(pickle.dumps(opened()))
    assert client.tokens_of(opened()) == client.tokens_of(again) == RESULTS["stored"]
