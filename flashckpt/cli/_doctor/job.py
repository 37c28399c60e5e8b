"""Checking all nodes under torchrun. They meet in its store, which a faulty node cannot break."""

import os
import socket
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from flashckpt.cli._doctor.compare import compare
from flashckpt.cli._doctor.links import check_link
from flashckpt.cli._doctor.node import NodeDoctor
from flashckpt.cli._doctor.report import Finding, NodeReport
from flashckpt.cli._doctor.storage import probe_files
from flashckpt.cluster.handshake import agree_on_launch
from flashckpt.errors import RankError

T = TypeVar("T")

_VISIBILITY_SECONDS = 3.0


def _host_store(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    # torch listens on every interface, even for a job that is confined to loopback.
    listener = socket.create_server((address, port)).detach() if address.startswith("127.") else None
    return dist.TCPStore(
        address, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener
    )


class Meeting:
    """One process for each node."""

    def __init__(self, doctor: NodeDoctor, report: NodeReport) -> None:
        self._doctor = doctor
        self._report = report
        self._node, self._nodes = int(os.environ["GROUP_RANK"]), int(os.environ["GROUP_WORLD_SIZE"])
        # Not `rendezvous("env://")`, which would wait for the ranks that take no part.
        hosts_store = self._node == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        patience = timedelta(seconds=doctor.timeout)
        try:
            tcp = (
                _host_store(address, port, patience)
                if hosts_store
                else dist.TCPStore(address, port, timeout=patience)
            )
            store = dist.PrefixStore("flashckpt-doctor", tcp)
            launch = agree_on_launch(store, self._node, self._nodes, doctor.timeout)
        except (RuntimeError, RankError) as error:
            raise RankError(
                f"not every node reached {address}:{port} within {doctor.timeout:g} s. See each node's "
                "output, and check the firewall and torchrun's --local-addr."
            ) from error
        self._store = dist.PrefixStore(launch, store)
        self._present = set(range(self._nodes))

    def examine(self) -> tuple[list[NodeReport], list[Finding]]:
        report, doctor = self._report, self._doctor
        names = self._exchange("name", report.node, str)
        doctor.examine(report)
        self._check_sharing()
        if len(self._present) == self._nodes:
            links = dist.PrefixStore("links", self._store)
            check_link(report, links, self._node, list(names.values()), doctor.timeout)
        reports = self._exchange("report", report, NodeReport)
        lost = [
            Finding(
                "node",
                "fault",
                "stopped answering",
                "Restart or replace it.",
                names.get(node, f"node {node}"),
            )
            for node in range(self._nodes)
            if node not in reports
        ]
        self._part()
        return list(reports.values()), lost + compare(list(reports.values()))

    def _check_sharing(self) -> None:
        """The first node that can use the directory writes a file, and the others look for it."""
        report, doctor = self._report, self._doctor
        works = not any(found.check == "storage" and found.level == "fault" for found in report.findings)
        able = [node for node, can in self._exchange("storage", works, bool, checks=3).items() if can]
        written: list[str] = []
        with ExitStack() as cleanup:

            def write() -> None:
                store = doctor.open_store()
                paths = cleanup.enter_context(probe_files(store, 1))
                store.write(paths[0], memoryview(b""))
                written.extend(paths)

            def look(path: str) -> None:
                report.sees_directory = doctor.open_store().appears(path, _VISIBILITY_SECONDS)

            if able[:1] == [self._node]:
                doctor.attempt(report, "storage", write)
            for paths in self._exchange("written", written, list[str]).values():
                if paths and works:
                    doctor.attempt(report, "storage", partial(look, paths[0]))
            self._exchange("looked", None, None)

    def _exchange(self, topic: str, value: T, kind: Any, checks: int = 1) -> dict[int, T]:
        """Each node's value. One that is silent for longer than its checks may take is left out."""
        deadline = time.monotonic() + (checks + 1) * self._doctor.timeout
        try:
            self._store.set(f"{topic}/{self._node}", msgspec.json.encode(value).decode())
            for node in sorted(self._present):
                while not self._store.check([f"{topic}/{node}"]):
                    if time.monotonic() > deadline:
                        self._present.remove(node)
                        break
                    time.sleep(0.05)
            answers = {node: self._store.get(f"{topic}/{node}") for node in sorted(self._present)}
        except RuntimeError as error:
            raise RankError(f"{self._report.node} lost its connection to the first node") from error
        return {node: msgspec.json.decode(data, type=kind) for node, data in answers.items()}

    def _part(self) -> None:
        """The store ends with the first node, so that one leaves last."""
        if self._node:
            self._store.set(f"done/{self._node}", "null")
        else:
            self._exchange("done", None, None)
