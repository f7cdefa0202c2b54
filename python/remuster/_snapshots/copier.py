"""Copies a rank's state into one of the agent's buffers. All of this runs on the taker's thread."""

from __future__ import annotations

import contextlib
import mmap
import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from remuster import _torch
from remuster._snapshots.agent import Agent
from remuster._snapshots.layout import Capture, Layout, view
from remuster._snapshots.samples import Samples, sample_views


class Copier:
    """What the thread keeps from one snapshot to the next."""

    def __init__(self, agent: Agent) -> None:
        # The agent has refused the memory for a snapshot.
        self.is_refused = False
        self._agent = agent
        self._layout: Layout | None = None
        self._description = b""
        self._mappings: dict[int, Mapping] = {}
        self._stream: Any = None

    @contextlib.contextmanager
    def on(self, device: torch.device | None, event: Any) -> Iterator[None]:
        """Work on a stream of this thread's own, behind `event`."""
        if device is None:
            yield
            return
        torch.cuda.set_device(device)
        self._stream = self._stream or torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._stream.wait_event(event)
        with torch.cuda.stream(self._stream):
            yield

    def prepare(self, answer: dict[str, Any], capture: Capture) -> Mapping | None:
        """Do all that does not read the tensors' values, so that a step need not wait for it."""
        layout = self._layout
        if layout is None or layout.key != Layout.key_of(capture, answer["shares"]):
            layout = self._layout = Layout(capture, answer["shares"], *answer["place"])
        self._description = layout.describe(capture)
        buffer, size = answer["buffer"], layout.size + len(self._description)
        serial, capacity = buffer["serial"], buffer["capacity"]
        if capacity < size:
            capacity = self._agent.ask("reserve", bytes=size).get("capacity")
            self.is_refused = capacity is None
            if capacity is None:
                return None
        if serial not in self._mappings or self._mappings[serial].capacity != capacity:
            # The agent has two buffers for this rank at a time.
            for old in {serial, *list(self._mappings)[:-1]} & self._mappings.keys():
                self._mappings.pop(old).close()
            self._mappings[serial] = Mapping(buffer["path"], capacity, self._stream is not None)
        self._mappings[serial].prepare(layout, capture)
        return self._mappings[serial]

    def copy(self, mapping: Mapping, capture: Capture, samples: Samples) -> dict[str, Any] | None:
        """Write the piece, and return what the agent is to be told of it, or None if the state changed meanwhile."""
        layout = self._layout
        assert layout is not None
        mapping.write(layout, capture, self._description)
        if self._stream is not None:
            self._stream.synchronize()
        expected = samples.by_tensor()
        if mapping.samples() != [expected[index] for index in layout.written]:
            return None
        piece: dict[str, Any] = {
            "length": layout.size + len(self._description),
            "can_be_saved": capture.can_be_saved,
        }
        if layout.shares:
            digest = zlib.crc32(b"".join(expected[index] for index in capture.shared))
            piece["replicated"] = layout.structure << 32 ^ digest if capture.is_replicated else None
            piece["sharing"] = {"structure": layout.structure, "digest": digest}
        return piece

    def close(self) -> None:
        while self._mappings:
            self._mappings.popitem()[1].close()


class Mapping:
    """One of the agent's buffers, mapped into this process."""

    def __init__(self, path: str, capacity: int, is_pinned: bool) -> None:
        self.capacity = capacity
        fd = os.open(path, os.O_RDWR)
        try:
            self._map = mmap.mmap(fd, capacity, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        finally:
            os.close(fd)
        self._map.madvise(mmap.MADV_DONTFORK)
        self._memory = torch.frombuffer(self._map, dtype=torch.uint8)
        self._layout: Layout | None = None
        self._targets: list[torch.Tensor] = []
        self._sample_views: list[torch.Tensor] = []
        # A GPU copies to pinned memory by itself, at the full speed of the bus.
        self._is_pinned = is_pinned and self._pin()

    def _pin(self) -> bool:
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if int(runtime.cudaHostRegister(self._memory.data_ptr(), self.capacity, 0)) == 0:
            return True
        # The failure stays this thread's last error, which the next kernel launch reports and clears.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        return False

    def prepare(self, layout: Layout, capture: Capture) -> None:
        if layout is not self._layout:
            self._layout = layout
            self._targets = [view(self._memory, layout.places[index]) for index in layout.written]
            originals = [capture.tensors[index] for index in layout.written]
            self._sample_views = sample_views(self._targets, originals)

    def samples(self) -> list[bytes]:
        return Samples(self._sample_views).by_tensor()

    def write(self, layout: Layout, capture: Capture, description: bytes) -> None:
        """On a GPU, the copy is only queued on the current stream."""
        sources = [capture.tensors[index] for index in layout.written]
        # Only the first device's stream is waited for.
        is_queued = self._is_pinned and layout.gpus == 1
        _torch.copy_all(self._targets, sources, non_blocking=is_queued)
        self._map[layout.size : layout.size + len(description)] = description

    def close(self) -> None:
        if self._is_pinned:
            runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            runtime.cudaHostUnregister(self._memory.data_ptr())
            self._is_pinned = False
