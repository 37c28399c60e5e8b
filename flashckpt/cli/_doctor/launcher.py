"""How the job is started: torchrun's settings, the saver, and eviction notices."""

import os

from flashckpt.cli._doctor.report import NodeReport
from flashckpt.memory.root import memory_root
from flashckpt.saver.contact import saver_status
from flashckpt.saver.eviction import NoticeWatcher
from flashckpt.saver.protocol import RUN_VARIABLE
from flashckpt.saver.services import Options


def check_torchrun(report: NodeReport) -> None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        report.add("torchrun", "ok", "not checked: run `torchrun OPTIONS -m flashckpt doctor DIR` for that")
        return
    findings = len(report.findings)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        report.add(
            "torchrun",
            "warning",
            "the workers share the agents' store, so an elastic job hangs when a node joins",
            "Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 for every torchrun, and use --rdzv-backend=c10d.",
        )
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0":
        report.add(
            "torchrun",
            "warning",
            "no restarts are allowed, so one crash or lost node ends the job",
            "Train with --max-restarts=100: joins and losses use them up too.",
        )
    if len(report.findings) == findings:
        report.add("torchrun", "ok", "its settings allow restarts and resizes")


def check_saver(report: NodeReport) -> None:
    status = saver_status(memory_root())
    is_standalone = status and not status.log
    if "KUBERNETES_SERVICE_HOST" in os.environ and RUN_VARIABLE not in os.environ and not is_standalone:
        report.add(
            "saver",
            "warning",
            "a saver that is started on demand ends with the container, before it can flush",
            "Make `flashckpt run --` the entry point, or add a `flashckpt saver` sidecar with the same user.",
        )
    else:
        report.add("saver", "ok", f"pid {status.pid} answers" if status else "trainers will start one")
    for fault in status.errors() if status else []:
        report.add("saver", "fault", fault)


def check_notices(report: NodeReport) -> None:
    if not (options := Options.from_environment()).eviction:
        return
    watcher = NoticeWatcher(options.eviction, options.metadata_url, lambda notice: None)
    watcher.poll()
    if watcher.error:
        fix = "Check FLASHCKPT_EVICTION. On AWS, containers need the instance's metadata hop limit set to 2."
        report.add("notices", "fault", watcher.error, fix)
    elif watcher.notice:
        report.add("notices", "fault", f"this node is being evicted: {watcher.notice}", "Use another node.")
    else:
        report.add("notices", "ok", f"{options.eviction} answers, and has none")
