"""What a workflow that says `ray` gets where the cluster cannot be joined."""

import pytest

from slipstream.runtime import cluster as clusters
from slipstream.runtime.parallel.device_lists import RAY_CPU
from slipstream.runtime.parallel.host import pool
from support.workers.loading import spread


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("RAY_ADDRESS", "", "needs RAY_ADDRESS in the environment.* It is not set"),
        ("RAY_ADDRESS", "10.77.0.1:1", "No Ray cluster answers at 10.77.0.1:1"),
        ("RAY_AUTH_TOKEN", "0" * 64, "Could not join the Ray cluster.*token"),
    ],
    ids=["no address", "no cluster", "wrong token"],
)
def test_the_cause_is_named(cluster, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(RuntimeError, match=message):
        spread("wan", "ray:cpu,cpu")


@pytest.mark.thorough
def test_workers_for_an_earlier_list_of_devices_make_way(cluster, monkeypatch):
    monkeypatch.setattr(pool, "SECONDS_UNTIL_RELEASE", 600)  # as if a prompt were running
    earlier = spread("wan", "ray:cpu,cpu").model.remote.workers
    pools = pool.Pool._by_devices
    pools["another list"] = pools.pop((RAY_CPU, RAY_CPU))
    later = spread("wan", "ray:cpu,cpu").model.remote.workers
    assert later.executor.is_alive() and not earlier.executor.is_alive()
    later.close()


def test_another_torch_is_named():
    with pytest.raises(RuntimeError, match=r"host b has another torch: 2\.7 there, and 2\.9 here"):
        clusters.check_software("b", {"torch": "2.7"}, {"torch": "2.9"})
