"""The objective "energy" where there is no counter."""

import json

import numpy as np
import pytest

import maskforge


def test_a_cpu_tunes_nothing_and_still_runs(tmp_path, command):
    database = tmp_path / "kernels.db"
    maskforge.configure(database=database, objective="energy")
    matrix = maskforge.matrix(np.eye(8, dtype=np.float32), block=4)
    with pytest.raises(maskforge.Error, match="cpu has no energy counter"):
        matrix.tune([1], device="cpu", progress=False)
    x = np.arange(8, dtype=np.float32)
    np.testing.assert_array_equal(matrix.linear(x), x)
    stats = json.loads(command("db", "stats", "--db", database, "--json").stdout)
    assert stats["winners"] == stats["trials"] == 0
    [miss] = json.loads(command("db", "list", "--misses", "--db", database, "--json").stdout)
    assert miss["parameters"]["objective"] == "energy"


def test_an_unknown_objective_is_refused():
    with pytest.raises(maskforge.InputError, match="'power'; use one of time, energy"):
        maskforge.configure(objective="power")
