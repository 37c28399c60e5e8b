"""Trying a private part of torch before it is trusted."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import TypeVar

import torch

log = logging.getLogger("flashckpt")

T = TypeVar("T")


def probe(part: str, fallback: str) -> Callable[[Callable[[], T]], Callable[[], T | None]]:
    """The probe runs once. If it raises, or its result is false, one warning says so."""

    def decorate(attempt: Callable[[], T]) -> Callable[[], T | None]:
        @cache
        @wraps(attempt)
        def run() -> T | None:
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    if result := attempt():
                        return result
                cause = "it behaves differently"
            except Exception as error:
                cause = repr(error)
            log.warning("cannot use %s in torch %s (%s), so %s", part, torch.__version__, cause, fallback)
            return None

        return run

    return decorate
