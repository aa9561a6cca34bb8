"""Times Burnish beside its peers in one run, checks the outputs against PyTorch, and prints times and ratios.

The peers are ONNX Runtime and, where it is installed, OpenVINO on the CPU, and torch.compile on the GPU. A time is the
median of the rounds, which the contenders take in turn. A ratio over 1 means that Burnish is faster.
The exit status is 1 if Burnish fails a case or its error is over the tolerance.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import contenders
from contenders import Case
from workers import Worker, WorkerError

MODELS = ("resnet50", "mobilenet_v3_large", "vit_b_16", "bert_base", "minilm_l6", "gpt2")
WAYS = {"onnx": contenders.BurnishFromOnnx, "torch": contenders.BurnishFromTorch}
Row = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if os.path.exists("/dev/nvidiactl") else "cpu")
    add("--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME", help=", ".join(MODELS))
    add("--batches", nargs="+", type=int, help="default: 1 on the CPU, 1 and 32 on the GPU")
    add("--precisions", nargs="+", choices=["fp32", "tf32", "fp16", "bf16"], help="default: CPU fp32, GPU fp16")
    add("--ways", nargs="+", choices=WAYS, default=["onnx"], help="how the model gets into Burnish")
    add("--dynamic", action="store_true", help="build for batches from 1 to 32, tuned at the one that is timed")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="an option for Burnish")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every contender on the CPU")
    add("--no-peer", action="store_true", help="time and check Burnish alone")
    add("--layers", action="store_true", help="print Burnish's time for each layer")
    add("--rounds", type=int, default=9)
    add("--timeout", type=float, default=200, help="seconds for any one export, compilation or round")
    add("--work", type=Path, help="a folder that keeps exports and references for later runs")
    add("--json", type=Path, help="a file for the results, rewritten after each case")
    options = parser.parse_args()
    if not all("=" in setting for setting in options.set):
        parser.error("--set takes NAME=VALUE")
    on_gpu = options.device == "cuda"
    options.batches = options.batches or ([1, 32] if on_gpu else [1])
    options.precisions = options.precisions or ["fp16" if on_gpu else "fp32"]
    return options


def line_up(case: Case, options: argparse.Namespace) -> dict[str, tuple[Any, ...]]:
    """Each contender's class and arguments. Of names that differ only after a slash, the fastest counts."""
    settings = dict(setting.split("=", 1) for setting in options.set)
    entrants: dict[str, tuple[Any, ...]] = {
        f"burnish-{way}": (WAYS[way], case, options.dynamic, settings) for way in options.ways
    }
    if options.no_peer:
        return entrants
    if case.device == "cuda":
        entrants["torch.compile/plain"] = (contenders.TorchCompile, case, False)
        entrants["torch.compile/pdl"] = (contenders.TorchCompile, case, True)
    else:
        entrants["onnxruntime"] = (contenders.OnnxRuntime, case)
        if importlib.util.find_spec("openvino"):
            entrants["openvino"] = (contenders.OpenVino, case)
    return entrants


def measure(case: Case, workers: dict[str, Worker], options: argparse.Namespace) -> Row:
    results: dict[str, Row] = {name: {} for name in workers}

    def ask(name: str, method: str) -> Any:
        try:
            answer = workers[name].call(method)
        except WorkerError as error:
            results[name]["failure"] = str(error)
            return None
        if case.device == "cpu":
            workers[name].pause()
        return answer

    for worker in workers.values():
        worker.wait()
    for name, method in itertools.product(workers, ["build", "check"]):
        results[name].update(ask(name, method) or {})
    rounds = [{name: ask(name, "time") for name in workers} for _ in range(options.rounds)]
    for name, result in results.items():
        if "failure" not in result:
            result["seconds"] = statistics.median(times[name] for times in rounds)
        if options.layers and name.startswith("burnish") and (profile := ask(name, "layers")):
            result["layers"] = [layer._asdict() for layer in profile.layers]
            print(f"\n{case.model}, batch {case.batch}, {case.precision}, {name}\n{profile}\n")
        workers[name].close()
    return {"model": case.model, "batch": case.batch, "precision": case.precision, "results": results}


def is_right(result: Row) -> bool:
    return "failure" not in result and result["error"] <= result["tolerance"]


def ratios(row: Row) -> dict[tuple[str, str], float]:
    """By (way, peer). A wrong result of Burnish's has no ratio."""
    peers: dict[str, float] = {}
    for name, result in row["results"].items():
        if not name.startswith("burnish") and "seconds" in result:
            peer = name.partition("/")[0]
            peers[peer] = min(result["seconds"], peers.get(peer, float("inf")))
    ours = {name: r["seconds"] for name, r in row["results"].items() if name.startswith("burnish") and is_right(r)}
    return {(way, peer): peers[peer] / ours[way] for way in ours for peer in peers}


def print_row(row: Row) -> None:
    label = f"{row['model']:19} {row['batch']:5} {row['precision']:5}"
    for name, result in row["results"].items():
        if "failure" in result:
            text = f"FAILED: {result['failure'][:400]}"
        else:
            text = f"{result['seconds'] * 1e6:10.1f}  {result['error']:7.1e}"
            if name.startswith("burnish"):
                text += f" {'<=' if is_right(result) else 'WRONG, over'} {result['tolerance']:.1e}"
                text += f"  built in {result['build_seconds']:.1f} s"
                text += "".join(f"  {ratio:.2f}x {peer}" for (way, peer), ratio in ratios(row).items() if way == name)
        print(f"{label} {name:19} {text}", flush=True)
        label = " " * len(label)


def geometric_means(rows: list[Row]) -> list[Row]:
    groups: dict[tuple[Any, ...], list[float]] = {}
    for row in rows:
        for pair, ratio in ratios(row).items():
            groups.setdefault((row["batch"], row["precision"], *pair), []).append(ratio)
    keys = ("batch", "precision", "way", "peer")
    return [
        dict(zip(keys, key, strict=True), models=len(values), ratio=statistics.geometric_mean(values))
        for key, values in groups.items()
    ]


def run_cases(options: argparse.Namespace, cleanup: contextlib.ExitStack) -> list[Row]:
    def start(*entrant: Any) -> Worker:
        worker = Worker(options.timeout, *entrant)
        cleanup.callback(worker.close)
        return worker

    def start_references(model: str) -> Worker:
        export = "onnx" in options.ways or (options.device == "cpu" and not options.no_peer)
        return start(contenders.References, [case for case in cases if case.model == model], export)

    def start_case(case: Case) -> dict[str, Worker]:
        return {name: start(*entrant) for name, entrant in line_up(case, options).items()}

    folder = options.work or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    folder.mkdir(parents=True, exist_ok=True)
    threads = options.threads if options.device == "cpu" else 1
    grid = itertools.product(options.precisions, options.batches, options.models)
    cases = [Case(model, batch, precision, options.device, threads, folder) for precision, batch, model in grid]

    # For the GPU, all that can be prepared is prepared side by side, and has ended before anything is tuned or timed.
    early = options.device == "cuda"
    references = {model: start_references(model) for model in options.models if early}
    started = {case: start_case(case) for case in cases if early}
    for worker in itertools.chain(references.values(), *(workers.values() for workers in started.values())):
        worker.wait()

    print(f"{'model':19} batch {'type':5} {'':19} {'us':>10}  error", flush=True)
    rows: list[Row] = []
    for case in cases:
        references[case.model] = references.get(case.model) or start_references(case.model)
        references[case.model].wait()
        references[case.model].close()
        rows.append(measure(case, started.get(case) or start_case(case), options))
        print_row(rows[-1])
        if options.json:
            report = {"device": options.device, "cases": rows, "geometric_means": geometric_means(rows)}
            options.json.write_text(json.dumps(report, indent=1))
    return rows


def main() -> int:
    options, start = parse_arguments(), time.monotonic()
    with contextlib.ExitStack() as cleanup:
        rows = run_cases(options, cleanup)
    print()
    for mean in geometric_means(rows):
        print("batch {batch}, {precision}: {way} is {ratio:.2f}x {peer} (geometric mean of {models})".format(**mean))
    ours = [result for row in rows for name, result in row["results"].items() if name.startswith("burnish")]
    print(f"{sum(map(is_right, ours))} of {len(ours)} cases are right; {time.monotonic() - start:.0f} s in all")
    return 0 if all(map(is_right, ours)) else 1


if __name__ == "__main__":
    sys.exit(main())
