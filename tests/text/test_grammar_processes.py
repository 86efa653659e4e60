"""Grammars work in forks and frozen programs, and after an interrupt at any line."""

import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from jaxsample import _grammar as grammar
from jaxsample._grammar.limits import trial
from jaxsample._streams.masks import grammar_mask
from tests.text.grammar_helpers import model

FORKS = """
import os, signal, threading, time
from jaxsample._grammar import token_table
from jaxsample._grammar.limits import trial
from jaxsample._streams.masks import grammar_mask
from tests.text.grammar_helpers import model

m = model()
rows = [m.stream({"regex": "[ab]+"}), m.stream({"regex": "[0-9]+"})]
expected = grammar_mask(rows, m.config)
(child,) = trial._children._all
pipe = child._process.stdin.fileno()

def hold(lock, held):
    with lock:
        held.set()
        time.sleep(0.05)

for number, lock in enumerate([token_table._BUILD_LOCK, trial._pipes_lock]):
    threading.Thread(target=hold, args=(lock, held := threading.Event())).start()
    held.wait()
    if not (pid := os.fork()):
        signal.alarm(60)
        assert not os.path.exists(f"/dev/fd/{pipe}")
        assert (grammar_mask(rows, m.config) == expected).all()
        assert m.accepts({"regex": f"child {number}"}, f"child {number}")
        raise SystemExit
    assert os.waitpid(pid, 0)[1] == 0
    assert m.accepts({"regex": f"parent {number}"}, f"parent {number}")
assert trial._children._all == {child}
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_a_fork_makes_masks_and_grammars_and_shares_no_pipe_or_lock_with_its_parent():
    subprocess.run([sys.executable, "-c", FORKS], cwd=Path(__file__).parents[2], check=True, timeout=300)


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "embedded"])
def test_a_program_that_is_not_python_is_never_started_again(frozen, monkeypatch, tmp_path):
    program = tmp_path / "app"
    program.write_text(f"#!/bin/sh\ntouch '{tmp_path}/started'\n")
    program.chmod(0o755)
    trial._children.close()
    monkeypatch.setattr(sys, "executable", str(program))
    if frozen:
        monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path))
        with pytest.warns(RuntimeWarning, match="no limit on time or memory"):
            assert model().accepts({"regex": "frozen"}, "frozen")
    else:
        assert model().accepts({"regex": "embedded"}, "embedded")
        assert trial._children._all
    assert not (tmp_path / "started").exists()


def test_an_interrupt_at_any_line_spoils_nothing_for_the_next_request():
    m, folder = model(), str(Path(grammar.__file__).parent)

    def is_interrupted(constraint, line):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(folder) else None

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            stream = m.stream(constraint)
            stream.push(m.encode("ab"))
            grammar_mask([stream], m.config)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(earlier)
        return False

    for line in itertools.count():
        constraint = {"regex": f"[a-z]+{line}"}
        if not is_interrupted(constraint, line):
            break
        assert m.accepts(constraint, f"abc{line}")
    assert line > 50


def test_compiling_changes_no_setting_of_the_process_and_leaves_no_thread(monkeypatch):
    m = model()
    monkeypatch.setattr(threading, "stack_size", None)
    assert m.accepts({"regex": "own stack"}, "own stack")
    assert all(type(thread).__name__ != "_DummyThread" for thread in threading.enumerate())
