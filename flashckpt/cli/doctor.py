import os
import socket
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from flashckpt.arguments import optional_amount
from flashckpt.cli._doctor.report import Finding, NodeReport
from flashckpt.cli._output import AsJson, ExitCode, print_json, print_table, say
from flashckpt.cli._storage import DirectoryArgument
from flashckpt.errors import sized


def _print(reports: list[NodeReport], findings: list[Finding], *, on_many: bool) -> None:
    for finding in findings:
        if not on_many or finding.level != "ok" or not finding.node:
            where = f"{finding.node}: " if finding.node and on_many else ""
            say(f"{finding.level:8}{finding.check:10}{where}{finding.message}")
            if finding.fix:
                say(f"{'':18}{finding.fix}")
    measured = list(dict.fromkeys(name for report in reports for name in report.speeds))
    say("")
    print_table(
        ["NODE", *map(str.upper, measured)],
        (
            [
                report.node,
                *(f"{sized(report.speeds[name])}/s" if name in report.speeds else None for name in measured),
            ]
            for report in reports
        ),
    )


def doctor(
    directory: DirectoryArgument,
    state_size: Annotated[
        float | None, typer.Option(metavar="GB", help="One node's state, to check that it fits.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, metavar="SECONDS", help="For each check.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Check shared memory, GPUs, storage and the launcher's settings, and say how to fix each fault.

    As `torchrun OPTIONS -m flashckpt doctor DIR`, it checks every node and the links between them, and
    names stragglers. The exit status is 1 if there is a fault.
    """
    from importlib.metadata import version

    from rich.console import Console

    from flashckpt.cli._doctor.node import NodeDoctor

    state_size = optional_amount("--state-size", state_size, "GB")
    node, nodes = os.environ.get("GROUP_RANK", "0"), os.environ.get("GROUP_WORLD_SIZE", "1")
    if "GROUP_RANK" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        return
    name = socket.gethostname() if nodes == "1" else f"node {node} ({socket.gethostname()})"
    report = NodeReport(name, f"flashckpt {version('flashckpt')} with torch {version('torch')}")
    examiner = NodeDoctor(directory, int(state_size * 1e9) if state_size else None, timeout)
    with Console(stderr=True).status("checking") if sys.stderr.isatty() else nullcontext():
        if nodes == "1":
            examiner.examine(report)
            reports, overall = [report], list[Finding]()
        else:
            from flashckpt.cli._doctor.job import Meeting

            reports, overall = Meeting(examiner, report).examine()
    if node != "0":
        return
    findings = [finding for each in reports for finding in each.findings] + overall
    is_healthy = all(finding.level != "fault" for finding in findings)
    if as_json:
        speeds = {each.node: each.speeds for each in reports}
        print_json({"ok": is_healthy, "findings": findings, "speeds": speeds})
    else:
        _print(reports, findings, on_many=nodes != "1")
    if not is_healthy:
        raise typer.Exit(ExitCode.FAULT)
