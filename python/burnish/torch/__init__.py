"""The PyTorch front end. Its names are also those of `burnish`, which imports it on first use."""

from .api import compile, convert_method_to_trt_engine
from .converters import register_converter
from .module import CompiledModule
from .network import Declined
from .runtime import EngineModule
from .specs import Device, DeviceType, EngineCapability, Input, TensorFormat, dtype, memory_format
from .storage import load, save

__all__ = [
    "CompiledModule",
    "Declined",
    "Device",
    "DeviceType",
    "EngineCapability",
    "EngineModule",
    "Input",
    "TensorFormat",
    "compile",
    "convert_method_to_trt_engine",
    "dtype",
    "load",
    "memory_format",
    "register_converter",
    "save",
]
