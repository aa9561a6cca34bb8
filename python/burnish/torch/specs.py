"""How Torch-TensorRT's users describe inputs and devices."""

from __future__ import annotations

import enum
import logging
import operator
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ..errors import DeviceError, OptionError

Range = tuple[int, int, int]  # min, typical, max

_SHORT_TYPES = {"u8": "uint8", "i8": "int8", "i32": "int32", "i64": "int64", "b": "bool", "bf16": "bfloat16"}
_SHORT_TYPES |= {f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)}
_SHORT_TYPES |= dict.fromkeys(["f8", "fp8", "float8"], "float8_e4m3fn")
dtype = SimpleNamespace(
    **{name: getattr(torch, full) for name, full in _SHORT_TYPES.items()},
    **{name: getattr(torch, name) for name in {*_SHORT_TYPES.values(), "half", "float", "double", "int", "long"}},
)
memory_format = TensorFormat = SimpleNamespace(
    **dict.fromkeys(["linear", "contiguous", "NCHW"], torch.contiguous_format),
    **dict.fromkeys(["hwc", "channels_last", "NHWC"], torch.channels_last),
    **dict.fromkeys(["dhwc", "channels_last_3d"], torch.channels_last_3d),
)


class DeviceType(enum.Enum):
    GPU = "gpu"
    DLA = "dla"
    CPU = "cpu"


class EngineCapability(enum.Enum):
    STANDARD = default = "standard"
    SAFETY = safe_gpu = "safety"
    DLA_STANDALONE = safe_dla = "dla_standalone"


class Device:
    """From a string such as "cuda:1", "gpu:0" or "cpu", a torch.device, or keywords."""

    def __init__(
        self,
        spec: str | torch.device | None = None,
        *,
        device_type: DeviceType | None = None,
        gpu_id: int = 0,
        dla_core: int | None = None,
        allow_gpu_fallback: bool = False,
    ) -> None:
        if spec is not None:
            kind, _, index = str(spec).lower().replace("cuda", "gpu").partition(":")
            if kind not in ("gpu", "dla", "cpu") or (index and not index.isdecimal()):
                raise OptionError(f"a device is 'cpu', 'cuda' or 'cuda:N', not '{spec}'")
            device_type = DeviceType(kind)
            gpu_id, dla_core = (gpu_id, int(index or 0)) if kind == "dla" else (int(index or -1), dla_core)
        self.device_type = device_type or (DeviceType.GPU if dla_core is None else DeviceType.DLA)
        self.gpu_id, self.dla_core, self.allow_gpu_fallback = gpu_id, dla_core, allow_gpu_fallback

    def __repr__(self) -> str:
        return f"Device(device_type={self.device_type}, gpu_id={self.gpu_id})"

    def to_torch(self) -> torch.device:
        if self.device_type == DeviceType.CPU:
            return torch.device("cpu")
        if self.device_type == DeviceType.DLA and not self.allow_gpu_fallback:
            raise DeviceError("Burnish does not run on a DLA; allow_gpu_fallback=True takes the GPU instead")
        if not torch.cuda.is_available():
            if not self.allow_gpu_fallback:
                raise DeviceError("a GPU was asked for, but PyTorch finds none")
            logging.getLogger("burnish").warning("a GPU was asked for, but PyTorch finds none: compiling for the CPU")
            return torch.device("cpu")
        return torch.device("cuda", self.gpu_id if self.gpu_id >= 0 else torch.cuda.current_device())


def resolve_device(device: Any) -> torch.device:
    if isinstance(device, Mapping):
        if unknown := set(device) - {"device_type", "gpu_id", "dla_core", "allow_gpu_fallback"}:
            raise OptionError(f"a device has no setting {', '.join(map(repr, sorted(unknown)))}")
        return Device(**device).to_torch()
    return (device if isinstance(device, Device) else Device(device)).to_torch()


def _read_ranges(shapes: Mapping[str, Any]) -> tuple[Range, ...]:
    keys = ("min_shape", "opt_shape", "max_shape")
    try:
        least, typical, most = ([operator.index(size) for size in shapes[key]] for key in keys)
        ranges = tuple(zip(least, typical, most, strict=True))
    except (KeyError, TypeError, ValueError):
        raise OptionError(f"an Input needs a shape, or {', '.join(keys)} of one rank, but got {shapes}") from None
    if not all(0 <= low <= middle <= high for low, middle, high in ranges):
        raise OptionError(
            f"an Input needs 0 <= min_shape <= opt_shape <= max_shape, but got {least}, {typical}, {most}"
        )
    return ranges


class Input:
    """An input's type and its shape, its range of shapes, or one such range for each optimisation profile."""

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        profiles: Sequence[Mapping[str, Sequence[int]]] | None = None,
        dtype: torch.dtype = torch.float32,
        format: torch.memory_format = torch.contiguous_format,
        name: str = "",
        shared_dims: Mapping[int, str] | None = None,
        tensor_domain: Any = None,
        torch_tensor: Any = None,
    ) -> None:
        if (shape is not None) + bool(profiles) + any(x is not None for x in (min_shape, opt_shape, max_shape)) != 1:
            raise OptionError("an Input takes one of: a shape; min_shape, opt_shape and max_shape; or profiles")
        if not isinstance(dtype, torch.dtype) or not isinstance(format, torch.memory_format):
            raise OptionError(f"an Input takes a torch.dtype and a torch.memory_format, not {dtype!r} and {format!r}")
        if shape is not None:
            min_shape = opt_shape = max_shape = shape
        single: Any = {"min_shape": min_shape, "opt_shape": opt_shape, "max_shape": max_shape}
        self.profiles = [_read_ranges(each) for each in profiles or [single]]
        if len({len(ranges) for ranges in self.profiles}) > 1:
            raise OptionError("an Input's profiles must have one rank")
        self.dtype, self.format, self.name = dtype, format, name
        self.shared_dims = dict(shared_dims or enumerate(getattr(min_shape, "_fields", ())))

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Input:
        return cls(tensor.shape, dtype=tensor.dtype)

    @property
    def envelope(self) -> list[Range]:
        """For each axis: the range over all profiles, with the first one's typical size."""
        return [
            (min(r[0] for r in axis), axis[0][1], max(r[2] for r in axis)) for axis in zip(*self.profiles, strict=True)
        ]

    @property
    def shape(self) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
        least, typical, most = (tuple(axis[i] for axis in self.envelope) for i in range(3))
        return least if least == most else {"min_shape": least, "opt_shape": typical, "max_shape": most}

    def example_tensor(self, field: str = "opt_shape") -> torch.Tensor:
        shape = self.shape
        example = torch.zeros(shape[field] if isinstance(shape, dict) else shape, dtype=self.dtype)
        return example.contiguous(memory_format=self.format)

    def __repr__(self) -> str:
        return f"Input(shape={self.shape}, dtype={self.dtype})"
