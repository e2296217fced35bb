"""What gathering the weights costs: sharded against replicated weights, on the same workers."""

from ....runtime.devices import Clock
from ....runtime.parallel.host.arrangement import Settings
from ....runtime.parallel.host.proxy import load_in_workers
from ....runtime.parallel.layout import REPLICATED, SHARDED
from ...console import Row, print_targets, say
from ..stopwatch import sampling_of, speedups
from .subjects import NETWORKS, devices_of, latent_of, random_weights, saved

STEPS, DEPTH, TOKENS, TARGET = 6, 8, 3072, 0.85


def run_benchmark(
    rounds: int, width: int | None, device_list: str, lengths: list[int] | None
) -> bool:
    devices, rows = devices_of(device_list), list[Row]()
    width = width or (512 if "cpu" in devices[0] else 1536)
    for name in NETWORKS:
        with saved(name, width, DEPTH) as file:
            models = {
                how: load_in_workers(file, devices, Settings(weights=how))
                for how in (REPLICATED, SHARDED)
            }
            wait = Clock(models[SHARDED].load_device).wait
            for tokens in lengths or (256, TOKENS):
                say(f"Measuring {name} at {tokens} tokens")
                for model in models.values():
                    sampling_of(model, latent_of(name, tokens), 1)(
                        lambda *_: None
                    )  # loads and warms up
                variants = {
                    how: sampling_of(m, latent_of(name, tokens), STEPS) for how, m in models.items()
                }
                share = speedups(variants, rounds, wait)[SHARDED]
                met = share >= TARGET if tokens >= TOKENS else ""
                rows.append([name, str(tokens), f"{share:.0%}", met])
    header = ["Model", "Tokens", "Of replicated's speed", f"{TARGET:.0%} met"]
    return print_targets(header, rows, random_weights(width, DEPTH, STEPS, devices, rounds))
