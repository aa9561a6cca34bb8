"""Per-layer times."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from .errors import FileError
from .options import Path


class LayerTime(NamedTuple):
    name: str
    tactic: str
    seconds: float


class Profile:
    """The layers of some runs, each in order. It prints as a table."""

    def __init__(self) -> None:
        self.runs: list[list[LayerTime]] = []

    def __call__(self, layers: list[LayerTime]) -> None:
        self.runs.append(layers)

    @property
    def layers(self) -> list[LayerTime]:
        """Each layer with its median time."""
        times: dict[tuple[int, str, str], list[float]] = {}
        for run in self.runs:
            for index, (name, tactic, seconds) in enumerate(run):
                times.setdefault((index, name, tactic), []).append(seconds)
        return [LayerTime(name, tactic, sorted(seen)[len(seen) // 2]) for (_, name, tactic), seen in times.items()]

    def __str__(self) -> str:
        layers = self.layers
        total = sum(layer.seconds for layer in layers)
        width = max([len("tactic")] + [len(layer.tactic) for layer in layers])
        rows = [f"{'us':>10} {'share':>6}  {'tactic':{width}}  layer"]
        rows += [
            f"{seconds * 1e6:10.1f} {seconds / (total or 1):6.1%}  {tactic:{width}}  {name}"
            for name, tactic, seconds in [*layers, LayerTime("total", "", total)]
        ]
        return "\n".join(rows)

    def save(self, path: Path) -> None:
        """Writes a trace for Perfetto, with the runs end to end."""
        events, now = [], 0.0
        for run in self.runs:
            for name, tactic, seconds in run:
                span = {"name": name, "ts": now, "dur": seconds * 1e6, "args": {"tactic": tactic}}
                events.append({"ph": "X", "pid": 0, "tid": 0, "cat": "burnish", **span})
                now += seconds * 1e6
        try:
            with open(path, "w", encoding="utf-8") as file:
                json.dump({"traceEvents": events}, file)
        except OSError as error:
            raise FileError(f"cannot write '{os.fspath(path)}': {error.strerror}") from error
