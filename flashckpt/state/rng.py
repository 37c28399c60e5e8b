"""Random generators: the global ones as one object with a state dict, and others as values."""

import random
from array import array
from typing import Any

import numpy as np
import torch

from flashckpt.state.containers import Unstorable

RNG_MARK = "flashckpt.RNG"
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _portable(value: Any) -> Any:
    """NumPy's state with its arrays as bytes, so that all of it is one plain value."""
    if isinstance(value, dict):
        return {key: _portable(child) for key, child in value.items()}
    return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value


def _native(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _native(child) for key, child in value.items()}
    return np.frombuffer(value[1], value[0]) if isinstance(value, tuple) else value


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def split_python(generator: Any) -> tuple[Any, ...]:
    version, words, gaussian = generator.getstate()
    return version, array("I", words).tobytes(), gaussian


def refill_python(generator: Any, parts: tuple[Any, ...]) -> Any:
    version, words, gaussian = parts
    generator.setstate((version, tuple(array("I", words)), gaussian))
    return generator


def join_python(parts: tuple[Any, ...]) -> random.Random:
    return refill_python(random.Random(0), parts)


def split_torch(generator: torch.Generator) -> dict[str, Any]:
    return {"device": generator.device.type, "state": generator.get_state().numpy().tobytes()}


def refill_torch(generator: torch.Generator, parts: dict[str, Any]) -> torch.Generator:
    return generator.set_state(_as_tensor(parts["state"]))


def join_torch(parts: dict[str, Any]) -> torch.Generator:
    return refill_torch(torch.Generator(parts["device"]), parts)


def split_legacy(generator: Any) -> dict[str, Any]:
    return _portable(generator.get_state(legacy=False))


def refill_legacy(generator: Any, parts: dict[str, Any]) -> Any:
    generator.set_state(_native(parts))
    return generator


def join_legacy(parts: dict[str, Any]) -> np.random.RandomState:
    return refill_legacy(np.random.RandomState(_BIT_GENERATORS[parts["bit_generator"]](0)), parts)


def split_seeds(seeds: Any) -> dict[str, Any]:
    return {key: np.asarray(value).tolist() for key, value in getattr(seeds, "state", {}).items()}


def join_seeds(parts: dict[str, Any]) -> np.random.SeedSequence:
    return np.random.SeedSequence(**parts)


def split_bits(bits: Any) -> dict[str, Any]:
    if type(bits) not in _BIT_GENERATORS.values():
        raise Unstorable(f"a generator over {type(bits).__name__}", "Save its bit generator's state.")
    # `spawn` draws on the seed sequence, which the state leaves out.
    return _portable(bits.state) | {"seed_sequence": split_seeds(bits.seed_seq)}


def refill_bits(bits: Any, parts: dict[str, Any]) -> Any:
    type(bits).__init__(bits, join_seeds(parts["seed_sequence"]))  # the only way to set it
    bits.state = _native(parts)
    return bits


def join_bits(parts: dict[str, Any]) -> Any:
    return refill_bits(_BIT_GENERATORS[parts["bit_generator"]](0), parts)


class RNG:
    """The state of Python's, NumPy's and torch's generators, and of those of the CUDA devices.

    Each rank gets its own back. After a resize, new ranks keep what they have.
    """

    def state_dict(self) -> dict[str, Any]:
        state = {
            RNG_MARK: 1,
            "python": split_python(random),
            "numpy": split_legacy(np.random),
            "torch": torch.get_rng_state().numpy().tobytes(),
        }
        if torch.cuda.is_initialized():
            # From the current device on, because a restarted rank may be given another device.
            state["cuda"] = [torch.cuda.get_rng_state(device).numpy().tobytes() for device in _cuda_devices()]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        refill_python(random, state["python"])
        refill_legacy(np.random, state["numpy"])
        torch.set_rng_state(_as_tensor(state["torch"]))
        if "cuda" in state and torch.cuda.is_available():
            for device, data in zip(_cuda_devices(), state["cuda"], strict=False):
                torch.cuda.set_rng_state(_as_tensor(data), device)


def _cuda_devices() -> list[int]:
    count, current = torch.cuda.device_count(), torch.cuda.current_device()
    return [(current + ahead) % count for ahead in range(count)]
