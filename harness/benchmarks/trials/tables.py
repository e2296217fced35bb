"""The recorded trial tables, on which Speed Up's priors are fitted and tested."""

import csv
import gzip
import io
import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from ....cache_backends.learning.records import SKETCH_SIZE, Job, Score

FILE = Path(__file__).with_name("trials.csv.gz")
# Each is a model and the noise in its answers. Nothing is fitted on the second group.
FITTED = (
    *("cifar10-eps 0.01", "demo-flux 0", "demo-flux 0.01", "demo-flux 0.1", "demo-wan 0"),
    *("demo-wan 0.01", "mixture-a-eps 0.01", "mixture-a-flow 0.01", "mixture-a-flow 0.03"),
)
HELD_OUT = (
    *("cifar10-flow 0.01", "demo-flux-distilled 0.01"),
    *("mixture-b-eps 0.01", "mixture-b-flow 0.01"),
)

Tables = dict[tuple[str, str], list[Score]]  # They are listed by model and decoder.


def write(tables: Tables) -> None:
    """Prompts and pictures are numbered, since only their sameness matters."""
    numbers: dict[object, int] = defaultdict(lambda: len(numbers))
    rows = [
        {"table": table, "decoder": decoder, **s.job.model_dump()}
        | s.model_dump(exclude={"job", "evaluations", "on_latent", "was_expected"})
        | {"budget": s.evaluations, "decibels": s.decibels[0]}
        | {"prompt": numbers[s.prompt], "picture": numbers[s.picture]}
        for (table, decoder), scores in sorted(tables.items())
        for s in scores
    ]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    FILE.write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))


def read(names: Iterable[str]) -> Tables:
    tables: Tables = defaultdict(list)
    with gzip.open(FILE, "rt", encoding="utf-8", newline="") as file:
        for row in (each for each in csv.DictReader(file) if each["table"] in names):
            prompt = random.Random(row["prompt"])
            fields = {name: value or None for name, value in row.items()} | {
                "job": Job.model_validate(row, strict=False),
                "prompt": [prompt.gauss(0, 1) for _ in range(SKETCH_SIZE)],
                "evaluations": row["budget"],
                "decibels": [row["decibels"]],
            }
            tables[row["table"], row["decoder"]].append(Score.model_validate(fields, strict=False))
    return tables


def by_job(scores: list[Score]) -> list[list[list[Score]]]:
    """Returns each job's pictures, each as its scores."""
    pictures = (list(own) for _, own in groupby(scores, lambda score: score.picture))
    return [list(own) for _, own in groupby(pictures, lambda picture: picture[0].job)]
