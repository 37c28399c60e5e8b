"""Naming a state's tensors, and deciding which are replicated, sharded or the rank's own."""

from typing import NamedTuple

import torch.distributed as dist
from msgspec import Struct
from torch import nn

from flashckpt.format.keys import Patterns, child_name
from flashckpt.format.schema import Branch, Kind
from flashckpt.state.containers import SEQUENCES, Unstorable
from flashckpt.state.optimizers import is_partitioned
from flashckpt.state.shards import Shard, shard_of
from flashckpt.state.values import encode, encode_keys
from flashckpt.state.walk import Flat, refusal

# In a plain state dict, only their names tell buffers from parameters.
_USUAL_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class Declared(NamedTuple):
    """What the user has said about the ranks' values."""

    replicated: Patterns = Patterns()
    per_rank: Patterns = Patterns()
    global_ranks: frozenset[int] = frozenset()


class Leaf(Struct, gc=False):
    name: str
    kind: Kind
    is_array: bool
    shard: Shard | None = None


def branches_of(flat: Flat) -> dict[str, Branch]:
    branches = {}
    for node in flat.nodes:
        try:
            branches[node.name] = Branch(node.type, encode_keys(node.keys), encode(node.extra))
            if node.type not in SEQUENCES and any(key != key for key in node.keys):
                raise Unstorable("a dict of tensors with NaN as a key")
            if not isinstance(node.children, str):
                for key, columns in zip(node.keys, node.children, strict=True):
                    branches[child_name(node.name, key)] = Branch("dict", encode_keys(columns))
        except Unstorable as error:
            raise refusal(node.name, error) from None
    return branches


def replicated_parameters(flat: Flat, declared: Declared) -> set[int]:
    """The ids of the parameters that DDP keeps equal on every rank."""
    return {
        id(parameter)
        for view in flat.modules.values()
        for ddp in view.ddp_modules
        if set(dist.get_process_group_ranks(ddp.process_group)) >= declared.global_ranks
        for name, parameter in ddp.module.named_parameters()
        if name not in ddp.parameters_to_ignore
    }


def leaves_of(flat: Flat, declared: Declared) -> list[Leaf]:
    """One for each of `flat.tensors`."""
    parameters = replicated_parameters(flat, declared)
    replicated_rows = {
        child_name(child_name(name, "state"), key)
        for name, optimizer, keys in flat.optimizers
        if not is_partitioned(optimizer)
        for parameter_id, key in keys.items()
        if parameter_id in parameters
    }
    leaves = []
    for position, (tensor, (name, node, is_array)) in enumerate(
        zip(flat.tensors, flat.tensor_names(), strict=True)
    ):
        leaves.append(leaf := Leaf(name, "rank", is_array))
        if position in flat.sharded:
            try:
                leaf.kind, leaf.shard = "sharded", shard_of(flat.sharded[position])
            except Unstorable as error:
                raise refusal(name, error) from None
        elif declared.per_rank.match(name):
            continue
        elif (node.name in flat.modules and not isinstance(tensor, nn.Parameter)) or name.endswith(
            _USUAL_BUFFERS
        ):
            leaf.kind = "buffer"
        elif (
            id(tensor) in parameters
            or name.rpartition("/")[0] in replicated_rows
            or declared.replicated.match(name)
        ):
            leaf.kind = "replicated"
    return leaves
