from types import SimpleNamespace

import pytest
import torch

from slipstream.runtime.parallel import constants
from slipstream.runtime.parallel.device_lists import RAY_CPU, RAY_GPU, choose_devices
from slipstream.runtime.parallel.host.arrangement import common_dtypes
from slipstream.runtime.parallel.host.method import why_no_gain
from slipstream.runtime.parallel.layout import Layout, choose_layout
from slipstream.runtime.parallel.transport.local import worker_environment
from slipstream.runtime.parallel.worker import groups
from slipstream.runtime.reporting.records import WorkerUse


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
    assert "Above cfg 1, turn on cfg_parallel" in choose_devices("auto", 2, False)[1]
    assert choose_devices("cuda:0,cuda:1", 2, False)[0] == ("cuda:0", "cuda:1")
    assert choose_devices("Ray", 0, True)[0] == (RAY_GPU,)
    assert choose_devices("ray: 4", 0, True)[0] == (RAY_GPU,) * 4
    assert choose_devices("ray:cpu, cpu", 0, True)[0] == (RAY_CPU,) * 2


@pytest.mark.parametrize(
    ("hosts", "lanes", "expected"),
    [
        ("aabb", 1, "Ulysses 2 x Ring 2"),
        ("aabb", 2, "CFG 2 x Ulysses 2"),
        ("ab", 1, "Ring 2"),
        ("aaab", 1, "Ring 4"),
    ],
)
def test_ulysses_stays_within_a_host(hosts, lanes, expected):
    assert str(choose_layout("auto", len(hosts), 40, lanes, hosts)) == expected


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ("backend:cudaMallocAsync", None),
        ("max_split_size_mb:9,backend:cudaMallocAsync", "max_split_size_mb:9"),
    ],
)
def test_workers_start_without_comfyuis_allocator(monkeypatch, setting, kept):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    assert worker_environment(["cuda:0", "cuda:1"], 0).get("PYTORCH_CUDA_ALLOC_CONF") == kept


def test_unlike_cards_compute_in_a_dtype_that_all_have():
    def card(stored, *possible):
        return SimpleNamespace(
            weight_dtype=stored, compute_dtype=possible[0], possible_dtypes=possible
        )

    bf16, fp16, fp8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
    assert common_dtypes([card(bf16, bf16, fp16)] * 2) is None
    assert common_dtypes([card(bf16, bf16, fp16), card(fp16, fp16)]) == (fp16, fp16)
    assert common_dtypes([card(fp8, bf16, fp16), card(fp8, fp16)]) == (fp8, fp16)
    assert common_dtypes([card(bf16, bf16), card(fp16, fp16)])[1] == torch.float32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1", "'0', which is not a device"),
        ("cuda:0,,cuda:1", "'', which is not a device"),
        ("cuda:0,cuda:2", "sees 2 CUDA devices"),
        ("cuda:0,cpu", "mixes"),
        ("cuda:1", "two or more"),
        *((text, "never part of a workflow") for text in ("ray://10.0.0.1:10001", "ray:10.0.0.1")),
        *((text, "two at least") for text in ("ray:1", "ray:cpu", "ray:999")),
    ],
)
def test_bad_device_lists(text, message):
    with pytest.raises(ValueError, match=message):
        choose_devices(text, 2, True)


def test_workers_hold_a_bounded_number_of_constants():
    sent, held, steady = constants.SentConstants(), {}, torch.ones(3, dtype=torch.bfloat16)
    for step in range(200):
        (first, second), changes = sent.swap_out([steady.clone(), torch.tensor(float(step))])
        assert (first in changes) == (step == 0)
        held = {key: value for key, value in (held | changes).items() if value is not None}
        assert torch.equal(held[first], steady)
        assert held[second] == step
    assert len(held) == constants.MOST_CONSTANTS


@pytest.mark.parametrize(
    ("layout", "communication", "measured_speedup"),
    [
        (Layout(1, 1, 1, 2), 32, 0.76),
        (Layout(1, 1, 1, 2), 24, 0.98),
        (Layout(1, 1, 1, 2), 12, 1.61),
        (Layout(1, 2, 1), 38, 0.66),
        (Layout(1, 2, 1), 17, 1.37),
    ],
    ids=str,
)
def test_the_node_warns_of_the_benchmarks_losing_runs(layout, communication, measured_speedup):
    one_device = (100 - communication) * layout.work_of_a_lane
    use = WorkerUse(communication, str(layout), {}, 100, one_device)
    assert bool(why_no_gain([use])) == (measured_speedup < 1)


def test_hidden_gpus_are_named_with_the_flag_that_shows_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # ComfyUI 0.42 does this on Windows.
    assert "--cuda-device all" in choose_devices("auto", 1, True)[1]
    with pytest.raises(ValueError, match=r"sees 1 CUDA devices.*--cuda-device all"):
        choose_devices("cuda:0,cuda:1", 1, True)


def test_a_torch_whose_gloo_is_broken_gets_a_remedy(monkeypatch):
    def broken(hostname):
        raise RuntimeError("makeDeviceForHostname(): unsupported gloo device")

    monkeypatch.setattr(torch.distributed.ProcessGroupGloo, "create_device", broken)
    with pytest.raises(RuntimeError, match="Update torch"):
        groups._gloo_on("127.0.0.1", None, 0, 1, groups.COLLECTIVE_TIMEOUT)
