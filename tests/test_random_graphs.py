"""Random graphs give ONNX Runtime's results, with the graph rewrites and without."""

import numpy as np
import onnx
import pytest

import burnish
from random_graphs import RandomGraph, run_onnxruntime


def check(model, feeds, **options):
    engine = burnish.build(model, tune=False, **options)
    for inputs, results in zip(feeds, run_onnxruntime(model, feeds), strict=True):
        for (name, actual), expected in zip(engine.run(inputs).items(), results, strict=True):
            assert actual.shape == expected.shape, name
            # The inputs are near 1 in size, so a result that cancels to nothing still has their rounding errors.
            limit = 2e-4 * max(np.abs(expected).max(), 1)
            assert np.abs(actual - expected).max() <= limit, f"{name} of\n{onnx.printer.to_text(model.graph)}"


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_random_graphs(device, first_seed):
    # Every kernel is compiled on a GPU, so that gets fewer graphs.
    for seed in range(first_seed * 10, first_seed * 10 + (100 if device == "cpu" else 10)):
        graph = RandomGraph(seed)
        for optimize in (False, True):
            check(graph.model(), graph.feeds(), device=device, optimize=optimize)
