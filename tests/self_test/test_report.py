import dataclasses
import itertools
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest

import jaxsample as js
from jaxsample import _self_test
from jaxsample._self_test import checks, plan, speed
from jaxsample._self_test.cases import all_cases
from jaxsample._self_test.isolation import Crash, isolated
from jaxsample._self_test.machine import Machine
from tests.self_test import jobs

SMALL = plan.PLANS["small"]
TUNIX = """
import jax
from tunix.needs import all_its_pins

def sample_top_p(logits, key, temperature, top_p, top_k):
    return jax.random.categorical(key, logits[:, -1] / temperature), None
"""


@pytest.mark.slow
def test_the_small_report_checks_and_times_everything(tmp_path):
    (tmp_path / "tunix/generate").mkdir(parents=True)
    (tmp_path / "tunix/__init__.py").write_text("raise SystemExit('The stack must not be imported.')")
    (tmp_path / "tunix/generate/sampler.py").write_text(TUNIX)
    program = """
import jax._src.xla_bridge, jaxsample.__main__
assert jaxsample.__main__.main() == 0
assert not jax._src.xla_bridge.backends_are_initialized(), "That would keep a TPU from the jobs."
"""
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    run = subprocess.run(
        [sys.executable, "-c", program, "--report", "small"], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "All checks passed.\nThis small run left out most checks." in run.stdout
    assert f"ok      against the reference: {SMALL.cases[0]}" in run.stdout
    names, _, cells = (line.strip("| ").split("|") for line in run.stdout.splitlines() if line[:1] == "|")
    timed = {name.strip() for name, cell in zip(names, cells, strict=True) if "(" in cell}
    assert {"xla", "xla over 2 devices", "jax.random.categorical", "Tunix (from source)"} <= timed


@pytest.mark.slow
def test_a_crash_loses_no_other_results_and_a_peer_fails_nothing(capsys):
    waiting = [plan.Job("a", jobs.aborts, True), plan.Job("b", jobs.raises, False)]
    failures, times = _self_test.run_jobs([*waiting, plan.Job("c", jobs.works, True)], None)
    printed = capsys.readouterr().out
    assert failures == 1
    for text in (
        "ok      before the abort",
        "SIGABRT",
        "no such layout",
        "an unexpected keyword",
        "after the",
    ):
        assert text in printed
    assert list(_self_test.table(times)) == [
        "| Request | Batch | a             | b | c                    |",
        "| ------- | ----- | ------------- | - | -------------------- |",
        "| greedy  | 1     | -             | - | 1,234 (0.62 x 2,000) |",
        "| greedy  | 8     | 30 (3.0 x 10) | - | -                    |",
    ]


@pytest.mark.slow
def test_a_job_that_hangs_is_stopped():
    (crash,) = isolated(jobs.hangs, seconds=1)
    assert isinstance(crash, Crash)
    assert crash.cause == "it was stopped after 1 s"
    assert not multiprocessing.active_children()


def test_a_chip_runs_each_implementation_whole_and_sharded():
    machine = Machine("gpu", 4, ["xla", "pallas"], [])
    ours = [job.name for job in plan.jobs(plan.PLANS["full"], machine) if job.is_ours]
    assert ours == ["xla", "pallas", "xla over 4 devices", "pallas over 4 devices"]
    assert [job.name for job in plan.jobs(plan.PLANS["self-test"], machine)] == ["xla", "pallas"]


@pytest.mark.slow
def test_the_checks_say_which_case_differs(monkeypatch):
    (name,) = SMALL.cases
    case = all_cases()[name]
    monkeypatch.setattr(
        checks, "all_cases", lambda salt=0: {name: dataclasses.replace(case, logits=case.logits[::-1])}
    )
    failed = [check.name for check in checks.check_all("xla", [name], 1) if check.fault]
    assert failed == [f"golden: {name}"]


@pytest.mark.slow
def test_a_wrong_call_is_not_timed(monkeypatch):
    sample = js.sample
    monkeypatch.setattr(js, "sample", lambda logits, *args, **more: sample(-logits, *args, **more))
    (check,) = speed.ours(SMALL.workload, "xla", is_sharded=False)
    assert check.fault.startswith("temperature=0.8: in tokens, 3 of 3 differ")


def test_floats_may_differ_by_rounding_only():
    def result(entropy):
        ints = np.int32([1])
        return js.Result(ints, ints, stats=js.Stats(np.float32([-np.inf]), np.float32([entropy]), ints))

    assert checks.result_difference(result(2.00001), result(2)) is None
    for wrong in (2.01, np.nan):
        assert checks.result_difference(result(wrong), result(2)).startswith("in stats.entropy")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["draw, bfloat16", "sample, float16, one watermark key"])
def test_the_checks_run_on_the_implementation_that_they_name(name):
    """Pallas cannot run on a CPU, so its refusal shows that it was asked."""
    _, golden = itertools.islice(checks.check_all("pallas", [name], 1), 2)
    assert "implementation='pallas' cannot be used" in golden.fault
