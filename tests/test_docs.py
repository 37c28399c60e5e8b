"""The manual's Python runs, and its links lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import flashckpt
from support.servers import running
from support.states import make_state, train_step

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- from (\S+) -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_blocks(blocks, folder):
    os.chdir(folder)
    state = make_state()
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    names = {"flashckpt": flashckpt, "torch": torch, "nn": nn, "state": state, "steps": 3, **state}
    names |= {"dataset": torch.randn(64, 16), "train_one_step": lambda: train_step(state)}
    for block in blocks:
        exec(block, names)
    return len(blocks)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_python_runs_or_is_quoted_from_a_tested_example(cluster, tmp_path, monkeypatch, page):
    found = BLOCK.findall(page.read_text())
    for example, block in found:
        if example:
            lines = {line.strip() for line in (ROOT / example).read_text().splitlines()}
            assert {line.strip() for line in block.splitlines()} - {"", "..."} <= lines
    blocks = [block for example, block in found if not example]
    if not any("s3://" in block for block in blocks):
        assert cluster.run(run_blocks, blocks, tmp_path, nodes="a") == [len(blocks)]
        return
    with running("s3") as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        url = server.new_url()
        blocks = [block.replace("s3://bucket", url) for block in blocks]
        assert cluster.run(run_blocks, blocks, tmp_path, nodes="a") == [len(blocks)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
