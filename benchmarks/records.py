"""A tool's conversion and scores, kept beside its model so that a later run can reuse them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from benchmarks.files import write_json
from benchmarks.scoring import Score
from benchmarks.tools.conversion import Conversion


@dataclass
class Record:
    conditions: str
    conversion: Conversion
    # By sample set and count, so that a run with --limit neither takes nor spoils a full score.
    scores: dict[str, Score] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path, conditions: str) -> Self | None:
        """The saved record, if there is one and it was made under these conditions."""
        saved = json.loads(path.read_text()) if path.exists() else {}
        if saved.get("conditions") != conditions:
            return None
        scores = {key: Score(**score) for key, score in saved["scores"].items()}
        return cls(conditions, Conversion(**saved["conversion"]), scores)
