"""The flags that `saver` and `run` share."""

import logging
import os
from typing import Annotated

import typer

from flashckpt.errors import UsageError
from flashckpt.saver.services import Cloud, Options, variable


def _checked_grace(seconds: float | None) -> float | None:
    if seconds is not None and not seconds >= 0:  # NaN too
        raise UsageError(f"--grace must be a number of seconds, not {seconds}")
    return seconds


Grace = Annotated[
    float | None,
    typer.Option(
        envvar=variable("grace"),
        callback=_checked_grace,
        metavar="SECONDS",
        help="Exit this long after SIGTERM at the latest. By default no write is cut short.",
    ),
]
Eviction = Annotated[
    Cloud | None, typer.Option(envvar=variable("eviction"), help="Watch for this cloud's eviction notices.")
]
MetadataUrl = Annotated[
    str | None,
    typer.Option(envvar=variable("metadata_url"), metavar="URL", help="Another metadata service."),
]
MetricsPort = Annotated[
    int | None,
    typer.Option(envvar=variable("metrics_port"), metavar="PORT", help="Serve Prometheus metrics."),
]
MetricsHost = Annotated[
    str | None,
    typer.Option(envvar=variable("metrics_host"), metavar="ADDRESS", help="Instead of 127.0.0.1."),
]


def adopt(**flags: object) -> Options:
    """Put the flags in the environment, from where trainers pass them on to any later saver."""
    os.environ.update({variable(name): str(value) for name, value in flags.items() if value is not None})
    logging.getLogger("flashckpt").setLevel(logging.INFO)
    return Options.from_environment()
