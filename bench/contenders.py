"""What is timed, and the references that it is checked against. Each class runs in a worker.

Frameworks are imported late, so that a process loads only its own, after its environment is set.
"""

from __future__ import annotations

import copy
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

CALLS = 20  # in one round on the GPU
ROUND_SECONDS = 0.1  # on the CPU
CONVOLUTIONAL = ("resnet50", "mobilenet_v3_large")  # untrained, so they amplify rounding


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str
    device: str
    threads: int
    folder: Path

    @property
    def onnx_path(self) -> Path:
        return self.folder / f"{self.model}.onnx"

    @property
    def reference_path(self) -> Path:
        return self.folder / f"{self.model}_{self.batch}_{self.precision}_{self.device}.npz"

    def feeds(self) -> dict[str, np.ndarray]:
        saved = np.load(self.reference_path)
        return {name: saved[name] for name in saved if name not in ("expected", "tolerance")}


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    difference = np.linalg.norm(actual.astype(np.float64) - expected)
    return float(np.nan_to_num(difference / np.linalg.norm(expected.astype(np.float64)), nan=np.inf, posinf=np.inf))


def _load(case: Case) -> tuple[Any, dict[str, Any]]:
    """The module and its inputs by name, in fp32 on the CPU."""
    import torch

    import workloads

    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(case.threads)
    module, inputs = workloads.build(case.model, case.batch)
    return module, dict(zip(["x"] if len(inputs) == 1 else ["ids", "mask"], inputs, strict=True))


def _in_precision(module: Any, inputs: dict[str, Any], device: str, precision: str) -> tuple[Any, list[Any]]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
    moved = [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs.values()]
    return copy.deepcopy(module).to(device, dtype), moved


def _eager(module: Any, inputs: dict[str, Any], device: str, precision: str) -> np.ndarray:
    module, moved = _in_precision(module, inputs, device, precision)
    for layer in module.modules():
        # On the CPU, fp16 products take minutes with weights in the order that GPT-2 keeps them.
        if device == "cpu" and precision == "fp16" and type(layer).__name__ == "Conv1D":
            layer.weight.data = layer.weight.t().contiguous().t()
    return module(*moved).float().cpu().numpy()


class References:
    """Writes one model's ONNX file, and for each case its inputs, PyTorch's fp32 result and the tolerance."""

    def __init__(self, cases: list[Case], export: bool) -> None:
        for case in cases:
            if not case.reference_path.exists():
                self._write_reference(case)
        if export and not cases[0].onnx_path.exists():
            self._export(cases[0])

    @staticmethod
    def _write_reference(case: Case) -> None:
        module, inputs = _load(case)
        expected = _eager(module, inputs, case.device, "fp32")
        tolerance = 5e-4 if case.model in CONVOLUTIONAL else 1e-4
        if case.precision != "fp32":
            tolerance = max(
                tolerance, 2 * relative_error(_eager(module, inputs, case.device, case.precision), expected)
            )
        partial = case.reference_path.with_suffix(".partial.npz")
        np.savez(partial, expected=expected, tolerance=tolerance, **{name: x.numpy() for name, x in inputs.items()})
        partial.replace(case.reference_path)

    @staticmethod
    def _export(case: Case) -> None:
        import torch

        torch.backends.mha.set_fastpath_enabled(False)  # the exporter does not know that kernel
        module, inputs = _load(replace(case, batch=2))
        partial = case.onnx_path.with_suffix(".partial")
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            str(partial),
            input_names=list(inputs),
            output_names=["y"],
            dynamic_axes={name: {0: "batch"} for name in inputs},
            opset_version=17,
            dynamo=False,
        )
        partial.replace(case.onnx_path)


class Contender:
    """The constructor may run beside other work. `build`, `check` and `time` have the machine to themselves."""

    run: Callable[[], Any]

    def __init__(self, case: Case) -> None:
        self.case = case

    def build(self) -> dict[str, Any]:
        """Gives what is worth reporting about the build."""
        return {}

    def result(self) -> np.ndarray:
        return np.asarray(self.run())

    def check(self) -> dict[str, float]:
        saved = np.load(self.case.reference_path)
        return {"error": relative_error(self.result(), saved["expected"]), "tolerance": float(saved["tolerance"])}

    def time(self) -> float:
        """The seconds that one call takes, over one round."""
        return self._time_on_cpu() if self.case.device == "cpu" else self._time_on_gpu()

    def _time_on_cpu(self) -> float:
        self.run()
        times: list[float] = []
        while sum(times) < ROUND_SECONDS:
            start = time.perf_counter()
            self.run()
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    def _time_on_gpu(self) -> float:
        import torch

        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(CALLS):
            self.run()
        start.record()
        for _ in range(CALLS):
            self.run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / CALLS


class OnnxRuntime(Contender):
    """Always in fp32: it has no other precision for an fp32 file."""

    def build(self) -> dict[str, Any]:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.case.threads
        options.log_severity_level = 3
        options.add_free_dimension_override_by_name("batch", self.case.batch)
        session = onnxruntime.InferenceSession(self.case.onnx_path, options, providers=["CPUExecutionProvider"])
        feeds = self.case.feeds()
        self.run = lambda: session.run(None, feeds)[0]
        return {"version": onnxruntime.__version__}


class OpenVino(Contender):
    def build(self) -> dict[str, Any]:
        # Without this package OpenVINO uses a stub, and so sends nothing.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        core, feeds = openvino.Core(), self.case.feeds()
        model = core.read_model(self.case.onnx_path)
        model.reshape({name: list(x.shape) for name, x in feeds.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.case.threads,
            "ENABLE_HYPER_THREADING": True,
            "INFERENCE_PRECISION_HINT": "bf16" if self.case.precision == "bf16" else "f32",
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        self.run = lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]
        return {"version": openvino.__version__}


class TorchCompile(Contender):
    """Inductor with freezing, channels-last and cudnn.benchmark, replayed as a CUDA graph with no input copy."""

    def __init__(self, case: Case, dependent_launch: bool) -> None:
        super().__init__(case)
        os.environ.update(
            TORCHINDUCTOR_FREEZING="1",
            TORCHINDUCTOR_ENABLE_PDL=str(int(dependent_launch)),
            TORCHINDUCTOR_CACHE_DIR=str(case.folder / f"inductor_{int(dependent_launch)}"),
            TORCHINDUCTOR_COMPILE_THREADS="1",
        )
        import torch

        torch.backends.cudnn.benchmark = True
        module, inputs = _in_precision(*_load(case), case.device, case.precision)
        self.inputs = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
        self.compiled = torch.compile(module.to(memory_format=torch.channels_last))
        self.run = lambda: self.compiled(*self.inputs)
        self.output = self.run()
        if case.device != "cpu":
            self._capture()

    def _capture(self) -> None:
        import torch

        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.run()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.output = self.run()
        self.run = graph.replay

    def build(self) -> dict[str, Any]:
        import torch

        return {"version": str(torch.__version__)}

    def result(self) -> np.ndarray:
        self.run()
        return self.output.float().cpu().numpy()


class Burnish(Contender):
    def __init__(self, case: Case, dynamic: bool, options: dict[str, str]) -> None:
        super().__init__(case)
        self.batches = (1, case.batch, max(case.batch, 32)) if dynamic else (case.batch,) * 3
        self.options = {"precision": case.precision, "device": case.device, **options}
        if case.device == "cpu":
            self.options["threads"] = str(case.threads)
        else:
            import torch

            torch.zeros(1, device=case.device)  # starts CUDA now, beside the other workers

    def build(self) -> dict[str, Any]:
        import burnish

        start = time.perf_counter()
        self.compile()
        return {"version": burnish.__version__, "build_seconds": time.perf_counter() - start}

    def compile(self) -> None:
        raise NotImplementedError


class BurnishFromOnnx(Burnish):
    def compile(self) -> None:
        import burnish

        self.feeds = self.case.feeds()
        batch = self.batches if len(set(self.batches)) > 1 else self.case.batch
        shapes = {name: [batch, *x.shape[1:]] for name, x in self.feeds.items()}
        self.engine = burnish.build(self.case.onnx_path, shapes=shapes, **self.options)
        stream = None
        if self.case.device != "cpu":
            import torch

            self.feeds = {name: torch.from_numpy(x).to(self.case.device) for name, x in self.feeds.items()}
            stream = torch.cuda.current_stream().cuda_stream
        self.run = lambda: self.engine.run(self.feeds, stream=stream)["y"]

    def result(self) -> np.ndarray:
        return np.asarray(self.engine.run(self.feeds)["y"])

    def layers(self) -> Any:
        return self.engine.profile(self.feeds)


class BurnishFromTorch(Burnish):
    def __init__(self, case: Case, dynamic: bool, options: dict[str, str]) -> None:
        super().__init__(case, dynamic, options)
        self.module, self.inputs = _in_precision(*_load(case), case.device, "fp32")

    def compile(self) -> None:
        import burnish

        specs = []
        for x in self.inputs:
            least, typical, most = ((batch, *x.shape[1:]) for batch in self.batches)
            specs.append(burnish.Input(min_shape=least, opt_shape=typical, max_shape=most, dtype=x.dtype))
        self.compiled = burnish.compile(
            self.module, inputs=specs, require_full_compilation=True, engine_options=self.options
        )
        self.run = lambda: self.compiled(*self.inputs)

    def result(self) -> np.ndarray:
        return self.run().cpu().numpy()

    def layers(self) -> Any:
        profile = self.compiled.enable_profiling()
        for _ in range(10):
            self.run()
        return profile
