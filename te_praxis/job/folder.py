"""What we add to a Paxml job folder. It imports neither JAX nor Pax, so it can refuse quickly."""

import contextlib
import dataclasses
import fcntl
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_praxis import storage

FORMAT = 1
# As the attribute TOKENIZER: the copy in the job's folder, wherever that has been moved to.
OWN_TOKENIZER = "<job>"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to build an experiment again.

    Attributes:
      exp: its class, as MODULE.Class.
      fiddle_flags: in place of `exp`, the Fiddle flags of paxml.main that build it.
      attributes: class attributes to set, as JSON values.
      overrides: `PATH=VALUE`, as in `--fdl.PATH=VALUE`.
    """

    exp: str | None = None
    fiddle_flags: list[str] = dataclasses.field(default_factory=list)
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    overrides: list[str] = dataclasses.field(default_factory=list)

    @property
    def names_experiment(self) -> bool:
        return bool(self.exp or self.fiddle_flags)

    def on_top_of(self, earlier: "Recipe") -> "Recipe":
        """An experiment that is named starts afresh; otherwise the earlier one goes on."""
        if self.names_experiment:
            return self
        overrides = [o for o in earlier.overrides if o not in self.overrides] + self.overrides
        attributes = earlier.attributes | self.attributes
        return dataclasses.replace(earlier, attributes=attributes, overrides=overrides)


@dataclasses.dataclass(frozen=True)
class Record:
    """The contents of job.json.

    Attributes:
      model: `description.of` the model.
      tokenizer: the tokenizer's fingerprint, if the job reads text.
    """

    recipe: Recipe
    model: dict[str, str]
    tokenizer: str | None = None


@dataclasses.dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    def tokenizer_name(self) -> str:
        """For `tokenizers.load`, if the job reads text. The byte tokenizer has no files."""
        return str(self.tokenizer.resolve()) if self.tokenizer.exists() else "bytes"

    def log(self, rank: int) -> Path:
        return self.path / (f"train.rank{rank}.log" if rank else "train.log")

    def finished_checkpoints(self) -> dict[int, Path]:
        """By step, oldest first. One that is being written has another name."""
        names = (re.fullmatch(r"checkpoint_(\d+)", p.name) for p in self.checkpoints.glob("*"))
        return dict(sorted((int(m[1]), self.checkpoints / m[0]) for m in names if m))

    def newest_checkpoint(self) -> tuple[int, Path]:
        if not (found := self.finished_checkpoints()):
            raise ValueError(f"There is no checkpoint in {self.checkpoints}.")
        return found.popitem()

    def read(self) -> Record | None:
        file = self.path / "job.json"
        if not file.exists():
            return None
        try:
            stored = storage.check_format(json.loads(file.read_bytes()), FORMAT, file)
            return Record(Recipe(**stored["recipe"]), stored["model"], stored["tokenizer"])
        except (json.JSONDecodeError, KeyError, TypeError, UnicodeDecodeError) as error:
            raise ValueError(
                f"{file} is damaged ({error}). Remove it, and pass --exp to write it again."
            ) from None

    def require(self) -> Record:
        if (record := self.read()) is None:
            raise ValueError(f"{self.path} has no job.json: neither train nor import-hf wrote it.")
        return record

    def write(self, record: Record, tokenizer_files: dict[str, bytes]) -> None:
        if tokenizer_files and "TOKENIZER" in record.recipe.attributes:
            attributes = record.recipe.attributes | {"TOKENIZER": OWN_TOKENIZER}
            recipe = dataclasses.replace(record.recipe, attributes=attributes)
            record = dataclasses.replace(record, recipe=recipe)
        if (
            record.tokenizer
            and self.tokenizer.exists()
            and {p.name for p in self.tokenizer.iterdir()} - tokenizer_files.keys()
        ):
            shutil.rmtree(self.tokenizer)  # our copy of one that has been replaced
        for name, contents in tokenizer_files.items():
            self.tokenizer.mkdir(exist_ok=True)
            with storage.replacing(self.tokenizer / name) as file:
                file.write(contents)
        storage.write_json(self.path / "job.json", {"format": FORMAT, **dataclasses.asdict(record)})

    @contextlib.contextmanager
    def locked(self, rank: int = 0) -> Iterator[None]:
        """The system releases the lock when its process ends, however it ends."""
        (self.path / "locks").mkdir(parents=True, exist_ok=True)
        with open(self.path / "locks" / str(rank), "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"Another job is already running in {self.path}, and holds its lock. "
                    "Stop it, or choose another --job_log_dir."
                ) from None
            yield
