"""Deleting the steps that retention lets go."""

from collections.abc import Iterable

from flashckpt.format.files import StepFile
from flashckpt.storage import catalog
from flashckpt.storage.pins import is_pinned, pinned_steps
from flashckpt.storage.retention import Retention
from flashckpt.storage.scores import Scoreboard
from flashckpt.storage.store import Store


def delete_files(store: Store, files: Iterable[StepFile]) -> None:
    """Delete manifests and receipts first, so that no crash leaves one without its parts."""
    files = list(files)
    store.delete(file.path for file in files if file.role != "part")
    store.delete(file.path for file in files if file.role == "part")
    for folder in {file.folder for file in files}:
        store.remove_if_empty(folder)


class Keeper:
    """Applies one launch's retention to its directory."""

    def __init__(self, store: Store, retention: Retention) -> None:
        self._store = store
        self._retention = retention
        self._scoreboard = Scoreboard(store, retention.best_metric)

    def tidy(self, step: int) -> None:
        """After a commit of `step`, delete what it replaced and what retention lets go."""
        store = self._store
        files = catalog.step_files(store, step) if self._retention.keeps_all else catalog.all_files(store)
        current = {commit.step: commit for commit in catalog.current_commits(files)}
        pending = {
            _as_commit(file)
            for file in files
            if file.step not in current or file.attempt > current[file.step].attempt
        }
        let_go = self._let_go(list(current.values()), pending) if current else set()

        def is_expendable(file: StepFile) -> bool:
            if (commit := _as_commit(file)) in pending:
                return commit in let_go
            commit = current[file.step]
            return file.attempt < commit.attempt or commit in let_go or file.role == "receipt"

        delete_files(store, filter(is_expendable, files))

    def _let_go(self, commits: list[StepFile], pending: set[StepFile]) -> set[StepFile]:
        retention = self._retention
        if retention.keeps_all:
            return set()
        scores, unreadable = self._scoreboard.read(commits)  # any of which might be the best
        let_go = set(commits) - retention.kept(commits, scores)
        # A slower saver may yet commit a pending attempt, so one goes only if it would then go too.
        # Until then its metrics are unknown.
        for attempt in () if retention.best_metric else pending:
            others = [commit for commit in commits if commit.step != attempt.step]
            if attempt not in retention.kept(sorted([*others, attempt]), {}):
                let_go.add(attempt)
        if not let_go:
            return let_go
        spared = unreadable | pinned_steps(self._store)
        return {one for one in let_go if one.step not in spared and not is_pinned(self._store, one.step)}


def _as_commit(file: StepFile) -> StepFile:
    """The regular commit that a file's attempt would be."""
    return file._replace(role="manifest", writer="", name="")
