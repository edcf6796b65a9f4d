"""Claims a run's folder and an attempt in it, without ever taking over another run's."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from tensorvitals.store import disk, documents, layout
from tensorvitals.store.attempt_files import AttemptFiles
from tensorvitals.store.documents import Document


@dataclass
class Destination:
    """Where a process records. Until the claim succeeds, `path` is only a wish."""

    path: Path
    is_claimed: bool
    rank: int
    attempt_number: int
    first_step: int
    disk_budget: int
    process: Document

    def create_attempt(self, manifest: Document) -> AttemptFiles:
        """May be called again after an OSError."""
        if not (self.is_claimed and self.path.is_dir()):
            self._claim()
        if not (self.path / layout.MANIFEST).exists():
            named = {**manifest, "name": self.path.name}
            disk.replace(self.path / layout.MANIFEST, documents.encode(named))
        attempt = layout.new_attempt(self.path, self.rank, self.attempt_number, self.first_step)
        files = AttemptFiles(attempt, self.process, self.disk_budget)
        # Should the folder vanish now, what is found there later is someone else's.
        self.is_claimed = False
        return files

    def _claim(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = self.path.with_name(f"{self.path.name}-{number}") if number > 1 else self.path
            try:
                path.mkdir()
            except FileExistsError:
                continue
            self.path, self.is_claimed = path, True
            return
