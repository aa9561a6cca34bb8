"""Builds ONNX models for the GPU side by side, and writes the time of every tactic and layer to one log.

It is for work on the CUDA kernels. Each case has its own process, so a crash or a hang loses only that case, and
the processes take turns to tune and to time. Inputs are `x` (an image) or `ids` and `mask`, as compare.py exports them.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from contenders import relative_error


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="+", type=Path)
    add("--batches", nargs="+", type=int, default=[1, 32])
    add("--precisions", nargs="+", default=["fp16"])
    add("--log", type=Path, required=True, help="a file to append to")
    add("--timeout", type=float, default=100)
    add("--turns", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def make_feeds(model: Path, batch: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The inputs, and ONNX Runtime's result for the last sample."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, random = onnxruntime.InferenceSession(model, options), np.random.default_rng(0)
    feeds: dict[str, np.ndarray] = {}
    for port in session.get_inputs():
        shape = (batch, *port.shape[1:])
        values = {"ids": random.integers(5, 30000, shape), "mask": np.ones(shape, np.int64)}
        feeds[port.name] = values.get(port.name, random.standard_normal(shape, np.float32))
    return feeds, session.run(None, {name: x[-1:] for name, x in feeds.items()})[0]


def seconds_a_call(engine: Any, feeds: list[dict[str, Any]]) -> float:
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for call in range(40):
            engine.run(feeds[call % len(feeds)], stream=0)
        engine.synchronize()
        rounds.append((time.perf_counter() - start) / 40)
    return float(np.median(rounds))


def run_case(model: Path, batch: int, precision: str, turns: Path) -> None:
    import cupy

    import burnish

    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("burnish").setLevel(logging.DEBUG)
    feeds, expected = make_feeds(model, batch)
    on_gpu = [{name: cupy.asarray(x) for name, x in feeds.items()} for _ in range(2)]
    with turns.open("w") as turn:

        def wait_to_tune(stage: str, done: int, total: int) -> None:
            if stage == "tuning" and done == 0:
                fcntl.flock(turn, fcntl.LOCK_EX)

        shapes = {name: x.shape for name, x in feeds.items()}
        engine = burnish.build(model, device="cuda", precision=precision, shapes=shapes, progress=wait_to_tune)
        fcntl.flock(turn, fcntl.LOCK_EX)
        error = relative_error(np.asarray(engine.run(feeds)["y"])[-1:], expected)
        fixed, changing = (seconds_a_call(engine, on_gpu[:count]) * 1e6 for count in (1, 2))
        for layer in engine.profile(on_gpu[0], runs=4).layers:
            print(f"layer {layer.seconds * 1e6:8.2f}  {layer.tactic:50} {layer.name}")
        print(f"{fixed:.1f} us, {changing:.1f} with changing inputs, error {error:.1e}", flush=True)
        os._exit(0)  # the GPU is then free for the next, with no teardown under way


def main() -> None:
    options = parse_arguments()
    cases = list(itertools.product(options.precisions, options.batches, options.models))
    if options.turns:
        return run_case(*reversed(cases[0]), options.turns)
    deadline = time.monotonic() + options.timeout
    with tempfile.TemporaryDirectory() as folder, options.log.open("a") as log:
        started = []
        for precision, batch, model in cases:
            output = Path(folder, f"{model.stem} {batch} {precision}")
            arguments = [
                model,
                "--batches",
                batch,
                "--precisions",
                precision,
                "--log",
                output,
                "--turns",
                f"{folder}/turns",
            ]
            with output.open("w") as file:
                command = [sys.executable, "-u", __file__, *map(str, arguments)]
                started.append((output, subprocess.Popen(command, stdout=file, stderr=file)))
        for output, process in started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            text = output.read_text()
            log.write(f"== {output.name}\n{text}\n")
            print(f"{output.name:30} {text.strip().rpartition(chr(10))[2][:200]}", flush=True)


if __name__ == "__main__":
    main()
