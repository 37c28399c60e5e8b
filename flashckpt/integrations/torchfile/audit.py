"""Making this process wait when it touches a file that is still being written. Python reports each touch."""

import os
import re
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from flashckpt.pipeline.file_saves import FileChange, FileRun

# For each event, how many of its first arguments are paths.
_TOUCHES = {
    "open": 1,
    **dict.fromkeys(["os.chmod", "os.chown", "os.remove", "os.rmdir", "os.truncate", "os.utime"], 1),
    **dict.fromkeys(["os.link", "os.rename", "os.symlink"], 2),
    **dict.fromkeys(["shutil.copyfile", "shutil.copytree", "shutil.move"], 2),
    "shutil.rmtree": 1,
}
_LISTINGS = {"os.listdir", "os.scandir"}
_COMMANDS = {"os.system", "subprocess.Popen"}
_EVENTS = frozenset({*_TOUCHES, *_LISTINGS, *_COMMANDS})


def _resolved(value: Any) -> str | None:
    if isinstance(value, str | bytes | os.PathLike) and "\0" not in (path := os.fsdecode(value)):
        return os.path.realpath(path)
    return None


def _concerns(event: str, args: tuple[Any, ...]) -> Callable[[str], bool]:
    """A test of whether the event involves a location."""
    if event in _COMMANDS:
        command = repr(args[:2])
        return lambda location: os.path.basename(location) in command
    if event in _LISTINGS:
        folder = _resolved(args[0] or ".")
        return lambda location: os.path.dirname(location) == folder
    names = args[: _TOUCHES[event]]
    if event == "os.symlink":  # its target is relative to the link
        names = (os.path.join(os.path.dirname(os.fsdecode(args[1])), os.fsdecode(args[0])), args[1])
    paths = list(filter(None, map(_resolved, names)))
    folders = () if event == "open" else tuple(f"{path}/" for path in paths)
    return lambda location: location in paths or location.startswith(folders)


def _blockers(run: FileRun, event: str, args: tuple[Any, ...]) -> list[FileChange]:
    pending, concerns = run.unsettled(), _concerns(event, args)
    coming = [location for change in pending for location in change.locations]
    if _may_destroy_last_copy(event, args, concerns, list(run.written), coming):
        return pending
    return [change for change in pending if any(map(concerns, change.locations))]


def _series(location: str) -> str:
    return re.sub(r"\d+", "0", location)


def _may_destroy_last_copy(
    event: str, args: tuple[Any, ...], concerns: Callable[[str], bool], written: list[str], coming: list[str]
) -> bool:
    """Scripts delete the last checkpoint on the line after they save the next."""
    if event in _COMMANDS and not re.search(r"\b(rm|unlink|delete)\b", repr(args[:2])):
        return False
    if event not in _COMMANDS and event not in ("os.remove", "shutil.rmtree"):
        return False
    if any(map(concerns, coming)):
        return True
    if doomed := list(filter(concerns, written)):
        # Keeping the last few need not wait: a later file of the same series is there already.
        later = [one for one in written[written.index(doomed[0]) :] if one not in doomed]
        return not all(
            any(_series(one) == _series(old) and os.path.exists(one) for one in later) for old in doomed
        )
    # It may be an earlier run's checkpoint, if it looks like these or lies beside them.
    if event in _COMMANDS:
        return True
    path = _resolved(args[0]) or ""
    folder, extension = os.path.dirname(path), os.path.splitext(path)[1]
    if event == "shutil.rmtree":
        return any(location.startswith(f"{folder}/") for location in coming)
    return any(os.path.dirname(one) == folder or (extension and one.endswith(extension)) for one in coming)


@cache
def install(current_run: Callable[[], FileRun | None]) -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS and (run := current_run()) and (run.engine.unfinished or run.engine.failures):
            caller = sys._getframe().f_back
            is_import = caller and caller.f_code.co_filename.startswith("<frozen importlib")
            if not is_import and not threading.current_thread().name.startswith("flashckpt-"):
                for change in _blockers(run, event, args):
                    change.handle.persisted.result()

    sys.addaudithook(hook)
