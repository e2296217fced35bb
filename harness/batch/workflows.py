"""Several workflows on several seeds. A failed run does not stop the others."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from ..api.client import Prompt
from ..console import say
from ..errors import HarnessError, ServerGone
from ..graphs.values import reseeded
from .servers import Servers, Task, hash_of, is_done

RUNS = "runs"


@dataclass(frozen=True)
class Run:
    workflow: Path
    case: int
    seed_offset: int
    task: Task
    folder: Path


def planned(
    prompts: dict[Path, list[Prompt]], seeds: int, timeout: float, warms_up: bool, folder: Path
) -> list[Run]:
    """Plans the runs. A folder's name hashes its prompt, so a changed workflow runs again."""
    runs = []
    for path, cases in prompts.items():
        for number, ((case, prompt), offset) in enumerate(product(enumerate(cases), range(seeds))):
            # Further runs keep the loaded models.
            task = Task(reseeded(prompt, offset), timeout, number == 0, warms_up)
            name = f"{path.stem[:60]}-{number + 1}-{hash_of(task.prompt)}"
            runs.append(Run(path, case + 1, offset, task, folder / RUNS / name))
    return runs


def run_all(servers: Servers, runs: list[Run]) -> list[str | None]:
    """Carries out every run, and returns each one's error message, or None where it succeeded."""
    if done := sum(is_done(run.folder) for run in runs):
        say(f"{done} of {len(runs)} runs are done already")
    errors = []
    for run, error in zip(runs, servers.map(partial(_attempt, servers), runs), strict=True):
        errors.append(error)
        say(f"[{len(errors)}/{len(runs)}] {run.folder.name}: {error or 'done'}")
    return errors


def _attempt(servers: Servers, run: Run) -> str | None:
    try:
        servers.run(run.task, run.folder)
    except ServerGone:
        raise
    except HarnessError as error:
        return str(error)
    return None
