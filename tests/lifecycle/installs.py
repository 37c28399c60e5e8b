"""Python environments with a flashckpt of their own."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

import flashckpt

_CHECKOUT = Path(__file__).parents[2]


def install(folder, release=None):
    """Returns the interpreter. Its flashckpt is a copy of this one or of a commit; all else is shared."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    if release:
        archive = subprocess.run(["git", "archive", release, "flashckpt"], cwd=_CHECKOUT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"this checkout's history lacks the commit {release}")
        subprocess.run(["tar", "-x", "-C", packages], input=archive.stdout, check=True)
    else:
        shutil.copytree(Path(flashckpt.__file__).parent, packages / "flashckpt")
    shutil.copy(find_spec("flashckpt._native").origin, packages / "flashckpt")
    (packages / "shared.pth").write_text("\n".join(sys.path))
    return folder / "bin" / "python"
