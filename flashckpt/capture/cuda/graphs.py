"""Whether any thread is capturing a CUDA graph.

Making every stream wait would spoil such a capture. The driver cannot be asked about all streams at once,
and torch has no hook, so the two methods that begin and end a capture are wrapped.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch

_lock = threading.RLock()
_capturing: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def no_new_graph_captures() -> Iterator[bool]:
    """Yields whether a capture is under way. None can begin before the block ends."""
    with _lock:
        yield bool(_capturing)


def track_graph_captures() -> None:
    if torch.backends.cuda.is_built():
        _track(torch.cuda.CUDAGraph)
        if hasattr(torch.accelerator, "Graph"):
            _track(torch.accelerator.Graph)


@cache
def _track(graph_class: Any) -> None:
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            _capturing.add(graph)
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            _capturing.discard(graph)
            raise

    @wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            _capturing.discard(graph)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
