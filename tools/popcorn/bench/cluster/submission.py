"""The folder of one `submit`: what was asked, which jobs run it, and each shard's records."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from popcorn.bench.cluster.shards import Shard
from popcorn.bench.terminal import CommandError
from popcorn.evidence.field_types import DAMAGE, well_typed
from popcorn.evidence.files import write_atomically

FILE = "submission.json"
FORMAT = 1


@dataclass
class Submission:
    """`fill` is each shard's command line, run in `cwd`. `plan` is a digest of the cases that they split.

    `jobs` maps a shard's number to its newest job.
    """

    folder: Path
    total: int
    fill: list[str]
    cwd: str
    out: str
    sbatch: dict[str, str | int | bool]
    plan: str = ""
    jobs: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Submission":
        path = folder / FILE
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) > FORMAT:
                raise CommandError(f"{path} has the newer format {version}: upgrade popcorn-dispatch")
            return well_typed(cls(folder, **fields))
        except OSError as error:
            raise CommandError(f"{folder} is not a folder that `submit` made: {FILE}: {error.strerror}") from None
        except DAMAGE:
            remedy = f"`popcorn merge {folder}/shards/*` still collects the results"
            raise CommandError(f"{path} is damaged: {remedy}") from None

    def save(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_atomically(self.folder / FILE, json.dumps({"format": FORMAT} | fields, indent=1).encode() + b"\n")

    @property
    def shards(self) -> list[Shard]:
        return [Shard(number, self.total) for number in range(1, self.total + 1)]

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    def job(self, shard: Shard) -> str:
        return self.jobs.get(str(shard.number), "")

    def results(self, shard: Shard) -> Path:
        return self.folder / "shards" / str(shard.number)

    def receipt(self, shard: Shard) -> Path:
        """Exists once every case of the shard has a record."""
        return self.results(shard) / "finished"
