"""The benchmarks' jobs, which take a step each in turn."""

import pytest

from slipstream.harness.benchmarks import stopwatch


def test_an_interrupt_ends_the_jobs_that_wait_for_their_turns(monkeypatch):
    steps, take_turn = [], stopwatch._Turns.take_turn

    def job(callback):
        for step in range(5):
            steps.append(step)
            callback()

    def interrupted(run):
        take_turn(run)
        if len(steps) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(stopwatch._Turns, "take_turn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stopwatch.speedups({"a": job, "b": job}, 1, lambda: None)
    assert steps == [0, 0, 1]
