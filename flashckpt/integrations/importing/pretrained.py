"""Published Transformers weights, whose keys `from_pretrained` renames, converts or ignores."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from flashckpt.format.keys import ROOT, child_name, child_names
from flashckpt.integrations.importing.sources import values_of
from flashckpt.state.modules import ModuleView, view_of
from flashckpt.state.objects import derives_from
from flashckpt.state.trainable import Trainable, module_of


def _is_pretrained(cls: type) -> bool:
    return derives_from(cls, "transformers.modeling_utils", "PreTrainedModel")


def _published_class(model: nn.Module) -> Any:
    """The library's own class, or remote code's. A user's subclass may need other arguments."""
    packages = ("transformers.models.", "transformers_modules.")
    classes = filter(_is_pretrained, type(model).__mro__)
    cls = next((cls for cls in classes if cls.__module__.startswith(packages)), None)
    return None if cls is None or cls.__name__.endswith("PreTrainedModel") else cls


class Conversions:
    """The source, with the weights of each Transformers model of the state as that model spells them."""

    def __init__(self, state: dict[Any, Any], stored: Mapping[Any, Any]) -> None:
        self.stored = dict(stored)
        self.tolerated: set[str] = set()
        """Names that only one side has, and that even a strict start goes without."""
        for key, entry in state.items():
            if isinstance(entry, nn.Module | Trainable) and isinstance(weights := stored.get(key), Mapping):
                self._convert(key, module_of(entry), weights)

    def _convert(self, key: Any, module: nn.Module, weights: Mapping[str, Any]) -> None:
        view, keys, lives = view_of(module)
        cls, model = _published_class(view.inner), view.inner
        if not cls or weights.keys() == set(keys):
            return
        weights = {name: values_of(weight) for name, weight in weights.items()}
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # it initializes what the source lacks
            twin, report = cls.from_pretrained(
                None,
                config=_without_quantization(model.config),
                state_dict=dict(weights),
                dtype=model.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        converted = {name: weight for name, weight in twin.state_dict().items() if name not in absent}
        shapes = {name: getattr(live, "shape", None) for name, live in zip(keys, lives, strict=True)}
        for name, shape, _ in report["mismatched_keys"]:
            if shape != shapes.get(name):  # a stand-in, for the matching to refuse
                converted[name] = torch.empty(shape, device="meta")
        # The live model may have more than its class, and the matching judges what does not fit.
        converted |= {name: weights[name] for name in keys if name in weights}
        unexpected = [name for name in sorted(report["unexpected_keys"]) if name not in converted]
        self.stored[key] = converted | dict.fromkeys(unexpected, torch.empty(0, device="cpu"))
        tolerated = [name for name in unexpected if _is_in_another_head(name, view)]
        tolerated += [name for name in report["missing_keys"] if _is_in_no_layer(name, view)]
        self.tolerated.update(child_names(child_name(ROOT, key), tolerated))


def _without_quantization(config: Any) -> Any:
    config = deepcopy(config)
    vars(config).pop("quantization_config", None)
    return config


def _is_in_another_head(key: str, view: ModuleView) -> bool:
    """In a named submodule that the model lacks, such as a pooler. One more layer of a stack is not."""
    prefixes = [key[: dot.end()] for dot in re.finditer(r"\.", key)]
    absent = next((prefix for prefix in prefixes if prefix not in view.by_prefix), None)
    return absent is not None and not re.search(r"\.\d+\.", f".{key}")


def _is_in_no_layer(key: str, view: ModuleView) -> bool:
    """Such as the mask embedding that only pre-training uses."""
    owner = view.by_prefix.get(key[: key.rfind(".") + 1])
    return bool(owner and _is_pretrained(type(owner.module)))
