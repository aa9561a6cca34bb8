"""What the CPU back end's tests share."""

import numpy as np
import pytest

import burnish
from helpers import make_model

# Each caps the choice, so a processor that lacks one repeats the one below.
each_isa = pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512_bf16"], indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    monkeypatch.setenv("BURNISH_CPU_ISA", request.param)
    return request.param


def build(model, **options):
    return burnish.build(model, **{"device": "cpu", "tune": 0, "threads": 3, **options})


def compute(nodes, feeds, weights=None, **options):
    """The value `y` of a small graph."""
    return np.asarray(build(make_model(nodes, feeds, ["y"], weights), **options).run(feeds)["y"])


def tactics_of(engine, feeds):
    return tuple(layer["tactic"] for layer in engine.plan(feeds)["layers"])


def each_tactic(model, feeds, **options):
    """Yields the tactics' names and `y`, for each way that is offered to run the model."""
    seen = set()
    for number in range(18):
        engine = build(model, tactics=f"#{number}", **options)
        names = tactics_of(engine, feeds)
        if names not in seen:
            seen.add(names)
            yield names, engine.run(feeds)["y"]
