"""Learns a profile for a setting, with the nodes, on other seeds and prompts than are scored."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from ....nodes.learn_profile import LearnProfile
from ...demo.sampling import sample, temporary_folders
from .subjects import Setting, Subject

QUEUES, FIRST_SEED = 4, 1000


@contextmanager
def learned_profile(setting: Setting, job: Subject) -> Iterator[str]:
    """Its name. The file is in a temporary folder."""
    name = uuid.uuid4().hex
    with temporary_folders():
        model = LearnProfile.execute(job.model, name)[0]
        for queue in range(QUEUES):
            one = job.for_learning(queue)
            sample(
                *(model, one.latent, setting.steps),
                *(one.conditioning(), one.conditioning(negative=True)),
                seed=FIRST_SEED + QUEUES * setting.seed + queue,
                cfg=job.cfg,
                sampler=setting.sampler,
                scheduler=setting.scheduler,
            )
        yield name
