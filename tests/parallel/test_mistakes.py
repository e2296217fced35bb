"""A user's mistake is named, and the workers keep their models."""

import pytest
import torch

from slipstream.harness.demo.sampling import random_text
from slipstream.nodes.parallel.sequence_parallel_loader import SequenceParallelLoader
from slipstream.runtime.parallel.host.workers import WorkerError
from support.models import sample
from support.workers.loading import FOLDER, alone, assert_close, processes_of, spread
from support.workers.vaes import spread_vae


def another_models_latent(model):
    with pytest.raises(
        ValueError, match=r"Parallel VAE Loader: .* 16 channels, and this one has 4"
    ):
        spread_vae("flux").decode(torch.zeros(1, 4, 8, 8))


def a_truncated_gguf(model):
    (FOLDER / "cut.gguf").write_bytes(b"GGUF\3\0\0\0\7")
    with pytest.raises(WorkerError, match=r"Loader: cut\.gguf is no whole GGUF file"):
        SequenceParallelLoader.execute("cut.gguf", "default", "cpu,cpu")


def another_models_prompt(model):
    ((text, options),) = random_text(1)
    with pytest.raises(WorkerError, match="Sequence-Parallel Loader: RuntimeError"):
        sample(model, 2, positive=[[text[..., :5], options]])


def another_models_negative_prompt(model):
    """Only the second lane of CFG parallel fails."""
    ((text, options),) = random_text(1)
    with pytest.raises(WorkerError, match="Sequence-Parallel Loader: RuntimeError"):
        sample(model, 2, negative=[[text[..., :5], options]], cfg=3.0)


@pytest.mark.parametrize(
    ("mistake", "weights"),
    [
        (another_models_latent, "replicated"),
        (a_truncated_gguf, "replicated"),
        (another_models_prompt, "replicated"),
        (another_models_prompt, "sharded"),
        (another_models_negative_prompt, "replicated"),
    ],
)
def test_a_mistake_costs_no_reload(two, mistake, weights):
    model = spread("wan", two, weights=weights)
    sample(model, 2)
    before = processes_of(model)
    mistake(model)
    assert_close(sample(model, 2), sample(alone("wan"), 2))
    assert processes_of(model) == before


def test_the_first_call_s_warm_up_does_not_dilute_the_share_of_communication(two):
    run = sample(spread("wan", two, seed=3), 4).run
    later = run["steps"][1:]
    spent = sum(step["ms"] * step["communication_share"] for step in later)
    expected = spent / sum(step["ms"] for step in later)
    assert run["parallel"]["communication_share"] == pytest.approx(expected, abs=2e-3)
