import os
import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import tilestep as ts

@ts.kernel
def double(x, out):
    for _ in ts.range(x.shape[0] // x.shape[0]):  # a loop of unknown length, so that threads are used
        out[ts.worker()] = 2 * x[ts.worker()]

def works():
    out = np.zeros(64)
    double[64](np.arange(64.0), out)
    return (out == 2 * np.arange(64)).all()
"""


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, with two threads, and gives what it prints."""

    def run(script, **environment):
        (tmp_path / "script.py").write_text(PRELUDE + script)
        environment = os.environ | {"TILESTEP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"} | environment
        done = subprocess.run(
            [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
