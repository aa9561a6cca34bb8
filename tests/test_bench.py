"""The benchmark's checks and arithmetic. It asserts no speed."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import compare
import contenders
from helpers import ROOT
from workers import Worker, WorkerError


def test_one_case_end_to_end(tmp_path):
    flags = ["--device=cpu", "--models=mobilenet_v3_large", "--rounds=1", "--layers", f"--json={tmp_path / 'r.json'}"]
    printed = subprocess.check_output([sys.executable, ROOT / "bench" / "compare.py", *flags], text=True)
    report = json.loads((tmp_path / "r.json").read_text())
    results = report["cases"][0]["results"]
    ours, theirs = results["burnish-onnx"], results["onnxruntime"]
    assert 0 < ours["error"] <= ours["tolerance"] == 5e-4 and ours["layers"][0]["name"] in printed
    assert report["geometric_means"][0]["ratio"] == pytest.approx(theirs["seconds"] / ours["seconds"])


def test_a_wrong_result_has_no_ratio_and_the_best_peer_counts():
    def row(error):
        ours = {"seconds": 1, "error": error, "tolerance": 1e-4}
        return {"results": {"burnish-onnx": ours, "p/a": {"seconds": 3}, "p/b": {"seconds": 2}, "q": {"failure": ""}}}

    assert compare.ratios(row(1e-5)) == {("burnish-onnx", "p"): 2}
    assert compare.ratios(row(contenders.relative_error(np.array([np.nan]), np.ones(1)))) == {}


@pytest.mark.parametrize(("entrant", "cause"), [((time.sleep, 600), "timed out"), ((os._exit, 3), "status 3")])
def test_a_worker_that_hangs_or_dies_is_reported(entrant, cause):
    with pytest.raises(WorkerError, match=cause):
        Worker(0.5 if cause == "timed out" else 60, *entrant).call("anything")
