"""Notices that a weight has changed, in constant time.

A tensor's version counter misses writes through `.data`, which is how LoRA adapters are merged. So a weight's storage
is marked copy-on-write, with no second owner: the first write clears the mark and copies nothing.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .cache import digest
from .network import storage_address

is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_digests = WeakIdKeyDictionary()  # by storage, then by view, for as long as the mark has stood
_lock = threading.Lock()
# Counts the times that a mark was renewed. Graphs share weights, so one that is marked may still have changed.
renewals = 0


def mark(weight: torch.Tensor) -> bool:
    """False for memory that PyTorch does not own, such as a mapped file's, which cannot be watched."""
    global renewals
    with _lock:
        if not is_marked(weight):
            try:
                torch._lazy_clone(weight.detach())
            except RuntimeError:
                return False
            _digests.pop(weight.untyped_storage(), None)
            renewals += 1
    return True


def fingerprint(weight: torch.Tensor) -> bytes:
    """Of the contents. It is worked out again only after a write."""
    if not mark(weight):
        return digest(weight)
    known = _digests.setdefault(weight.untyped_storage(), {})
    view = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    if view not in known:
        known[view] = digest(weight)
    return known[view]


def places(weights: list[torch.Tensor]) -> tuple[Any, ...]:
    return (*map(storage_address, weights), *map(torch.Tensor.storage_offset, weights))
