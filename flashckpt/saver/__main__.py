"""The saver that trainers start on demand: `python -m flashckpt.saver ROOT`."""

import logging
import os
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

from flashckpt.saver.daemon import Saver
from flashckpt.saver.protocol import log_path


def main(root: Path) -> None:
    os.umask(0o077)
    # Leaves the trainer's process tree, so that whatever kills the tree spares the saver.
    if os.fork():
        os._exit(0)
    if not (saver := Saver.take_root(root, log_path(root))):
        return
    # An inherited pipe would keep `torchrun | tee` from ever ending.
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    handler = RotatingFileHandler(log_path(root), maxBytes=1 << 19, backupCount=1, errors="backslashreplace")
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )
    sys.excepthook = lambda _, error, __: logging.critical("the saver has failed", exc_info=error)
    saver.serve()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
