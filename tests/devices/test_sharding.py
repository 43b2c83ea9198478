"""Several devices, and two processes, give the answers of one device."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.devices import analyses

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharding")]


def answers(*commands):
    program = [sys.executable, "-m", analyses.__name__]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    processes = [
        subprocess.Popen([*program, *map(str, command)], stdout=subprocess.PIPE, **options)
        for command in commands
    ]
    try:
        printed = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(text.splitlines()[-1]) for text in printed]


@pytest.fixture(scope="module")
def expected():
    found = {analyse.__name__: analyse(*analyses.tables()) for analyse in analyses.ANALYSES}
    return found | {"replicates": analyses.replicates()}


def test_four_devices_exchange_only_small_sums(expected):
    [found] = answers([4])
    for name, answer in expected.items():
        assert_allclose(found[name], answer, rtol=1e-7, atol=1e-10, err_msg=name)
    for analyse in analyses.ANALYSES:
        assert found[f"{analyse.__name__} exchanges"] <= 64
    assert found["residuals stay spread"]
    assert_allclose(found["replicates in a mesh"], expected["replicates"], rtol=1e-7)
    fit = ss.nls(analyses.curve, analyses.X, analyses.Y, analyses.START)
    assert_allclose(found["bootstrap"], fit.bootstrap(jax.random.key(0), 2), rtol=1e-7)
    assert_allclose(found["gradient"], jax.grad(analyses.slope)(analyses.Y, analyses.X)[:5])


def test_two_processes(expected):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for found in answers([2, 0, port], [2, 1, port]):
        for name, answer in expected.items():
            assert_allclose(found[name], answer, rtol=1e-7, atol=1e-10, err_msg=name)
