"""What an install needs on the Pythons that CI does not have. scripts/check_install.sh makes real ones."""

import importlib.metadata
import re
import runpy
import tomllib
from pathlib import Path

import pytest
import setuptools
from packaging.requirements import Requirement

import jaxsample as js

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("python", "oldest_wheel"), [("3.11", "0.10.2"), ("3.14", "0.10.2"), ("3.15", "0.11.1")]
)
def test_the_build_asks_for_a_jaxlib_that_has_a_wheel(python, oldest_wheel):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["build-system"]["requires"]
    jaxlibs = [each for each in map(Requirement, listed) if each.name == "jaxlib"]
    (chosen,) = [
        each for each in jaxlibs if not each.marker or each.marker.evaluate({"python_version": python})
    ]
    assert oldest_wheel in chosen.specifier


def test_the_package_the_install_and_the_changelog_name_one_release():
    latest = re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1]
    assert js.__version__ == importlib.metadata.version("jaxsample") == latest


def test_the_build_does_without_the_limited_api_which_free_threaded_python_lacks(monkeypatch):
    given = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(setuptools, "setup", given.update)
    runpy.run_path("setup.py")
    (kernel,) = given["ext_modules"]
    assert not kernel.py_limited_api and "bdist_wheel" not in given["options"]
