"""The references that DDP's reducer keeps to parameters. It writes through none of them."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from flashckpt.capture.probes import probe


class _References(NamedTuple):
    """To each parameter, at each stage of a reducer's life."""

    built: int
    ordered: int
    """Once a backward pass has shown the order of the gradients."""
    rebuilt: int
    """Once its buckets follow that order, and it has listed each one's parameters."""


class _WithoutZeroing(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_zeros = function is torch.ops.aten.zeros_like.default
        return torch.empty_like(args[0]) if is_zeros else function(*args, **(kwargs or {}))


def _list_buckets(reducer: Any) -> None:
    """A backward pass does, but nothing says whether one has. The copies made here are never touched."""
    with _WithoutZeroing():
        reducer._get_zeros_like_grad_buckets()


_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, frozenset[int]] = weakref.WeakKeyDictionary()
"""With the ids of the parameters in each one's reducer, which keeps them alive."""
_listed: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_searched_for: set[int] = set()


@probe("DDP's reducer", "DDP's parameters are copied inside save")
def _references() -> _References:
    class Alone(dist.ProcessGroup):
        def broadcast(self, tensors: Any, *options: Any) -> Any:
            (done := torch.futures.Future[Any]()).set_result(tensors)
            return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    parameter: Any = torch.zeros(1, device="cpu", requires_grad=True)
    group = Alone(0, 1)  # type: ignore[call-arg]
    reducer: Any = dist.Reducer([parameter], [[0]], [1 << 20], group)
    counts = [parameter._use_count()]
    reducer._push_all_rebuilt_params()
    counts.append(parameter._use_count())
    reducer._rebuild_buckets()
    _list_buckets(reducer)
    counts.append(parameter._use_count())
    assert reducer.get_backward_stats() == [0]
    return _References(*(count - 2 for count in counts))  # less Python's and the gradient accumulator's


def note_wrappers(wrappers: Iterable[DistributedDataParallel]) -> None:
    for wrapper in wrappers:
        if wrapper not in _wrappers and hasattr(wrapper, "reducer") and _references():
            reduced = frozenset(
                id(parameter)
                for name, parameter in wrapper.module.named_parameters()
                if parameter.requires_grad and name not in wrapper.parameters_to_ignore
            )
            # If some were frozen or thawed since it was built, nothing says which it has.
            is_known = len(reduced) == len(wrapper.reducer.get_backward_stats())
            _wrappers[wrapper] = reduced if is_known else frozenset()


def reducer_references(parameters: list[Tensor]) -> Counter[int]:
    """By the parameter's id."""
    counts: Counter[int] = Counter()
    if not (dist.is_available() and dist.is_initialized()):
        return counts
    wanted = set(map(id, parameters))
    if unknown := wanted.difference(_searched_for, *_wrappers.values()):
        # The state may hold the bare module, or a state dict. The search takes 0.1 s, so it is made once.
        _searched_for.update(unknown)
        classes = (DistributedDataParallel, *DistributedDataParallel.__subclasses__())
        note_wrappers(found for found in gc.get_referrers(*classes) if type(found) in classes)
    for wrapper, reduced in list(_wrappers.items()):
        if held := reduced & wanted:
            counts.update(dict.fromkeys(held, _references_of(wrapper)))
    return counts


def _references_of(wrapper: Any) -> int:
    if not (references := _references()):
        return 0
    if getattr(wrapper, "_has_rebuilt_buckets", False):
        if wrapper not in _listed:
            _list_buckets(wrapper.reducer)
            _listed.add(wrapper)
        return references.rebuilt
    will_rebuild = wrapper.static_graph or not wrapper.find_unused_parameters
    has_reduced = all(wrapper.reducer.get_backward_stats())
    return references.ordered if will_rebuild and has_reduced else references.built
