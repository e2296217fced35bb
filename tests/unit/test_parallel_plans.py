import pytest
import torch

from slipstream.runtime.parallel import constants
from slipstream.runtime.parallel.layout import choose_devices, choose_layout


@pytest.mark.parametrize(
    ("name", "ranks", "heads", "lanes", "expected"),
    [
        ("auto", 2, 24, 1, "Ulysses 2"),
        ("auto", 8, 12, 1, "Ulysses 4 x Ring 2"),
        ("auto", 3, 40, 1, "Ring 3"),
        ("auto", 4, 40, 2, "CFG 2 x Ulysses 2"),
        ("hybrid", 6, 40, 1, "Ulysses 2 x Ring 3"),
    ],
)
def test_layouts(name, ranks, heads, lanes, expected):
    assert str(choose_layout(name, ranks, heads, lanes)) == expected


@pytest.mark.parametrize(
    ("name", "ranks", "lanes", "message"),
    [("hybrid", 2, 1, "splits two ways"), ("auto", 3, 2, "even number")],
)
def test_impossible_layouts(name, ranks, lanes, message):
    with pytest.raises(ValueError, match=message):
        choose_layout(name, ranks, 24, lanes)


def test_devices():
    assert (
        choose_devices("auto", 2, True)[0]
        == choose_devices(" cuda:0, CUDA:1", 2, True)[0]
        == ("cuda:0", "cuda:1")
    )
    assert choose_devices("auto", 1, True) == ((), "there is only one device.")
    assert "WSL2" in choose_devices("auto", 2, False)[1]


@pytest.mark.parametrize(
    ("text", "nccl", "message"),
    [
        ("0,1", True, "'0', which is not a device"),
        ("cuda:0,", True, "'', which is not a device"),
        ("cuda:0,cuda:2", True, "sees 2 CUDA devices"),
        ("cuda:0,cpu", True, "mixes"),
        ("cuda:1", True, "two or more"),
        ("cuda:0,cuda:1", False, "WSL2"),
    ],
)
def test_bad_device_lists(text, nccl, message):
    with pytest.raises(ValueError, match=message):
        choose_devices(text, 2, nccl)


def test_workers_hold_a_bounded_number_of_constants():
    sent, held, steady = constants.SentConstants(), {}, torch.ones(3, dtype=torch.bfloat16)
    for step in range(200):
        (first, second), changes = sent.swap_out([steady.clone(), torch.tensor(float(step))])
        assert (first in changes) == (step == 0)
        held = {key: value for key, value in (held | changes).items() if value is not None}
        assert torch.equal(held[first], steady)
        assert held[second] == step
    assert len(held) == constants.MOST_CONSTANTS
