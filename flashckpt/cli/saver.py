import logging
import time
from pathlib import Path

import typer

from flashckpt.cli._output import ExitCode
from flashckpt.cli._serving import Eviction, Grace, MetadataUrl, MetricsHost, MetricsPort, adopt
from flashckpt.errors import CheckpointError, SharedMemoryError
from flashckpt.memory.root import memory_root
from flashckpt.saver.contact import request
from flashckpt.saver.daemon import Saver
from flashckpt.saver.protocol import Retire

log = logging.getLogger("flashckpt")

_ASK_EVERY_SECONDS = 0.01


def _take_over(root: Path) -> Saver:
    """A trainer may have started a saver on demand first. That one leaves once its flushes are done."""
    asked = False
    while not (daemon := Saver.take_root(root)):
        if request(root, Retire()) and not asked:
            log.info("waiting for the saver in %s to make way", root)
            asked = True
        time.sleep(_ASK_EVERY_SECONDS)
    return daemon


def saver(
    grace: Grace = None,
    eviction: Eviction = None,
    metadata_url: MetadataUrl = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
) -> None:
    """Run this node's saver in the foreground, as a sidecar or a service.

    On SIGTERM it tells trainers to stop and stores their newest state. The exit status is 0 if all is
    in storage, and 1 if not. It serves the trainers that share its user and FLASHCKPT_MEMORY_DIR.
    """
    options = adopt(
        eviction=eviction, metadata_url=metadata_url, metrics_port=metrics_port, metrics_host=metrics_host
    )
    root = memory_root()
    daemon = _take_over(root)
    if failure := daemon.services.enable(options):
        raise CheckpointError(failure)
    is_durable = daemon.serve(grace=grace)
    if daemon.has_lost_root():
        raise SharedMemoryError(f"{root} was deleted. If systemd did that, set RemoveIPC=no.")
    if not is_durable:
        raise typer.Exit(ExitCode.FAULT)
