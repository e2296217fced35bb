"""Commands that look into a worker. It imports this module, so they may be pickled."""

import time

import torch
import torch.distributed as dist


def _loaded(worker):
    return [model.weights for model in worker._models.values() if model.weights]


def models_with_weights(worker):
    return len(_loaded(worker))


def _last_loaded(worker):
    return _loaded(worker)[-1]


def watch_gathers(worker):
    weights = _last_loaded(worker)
    gather, weights.seen = weights._gather, []
    blocks = [weights._units[id(block)] for block in weights.patcher.model.diffusion_model.blocks]

    def watched(unit):
        if unit in blocks:
            weights.seen.append(weights._in_use is not None)
        return gather(unit)

    weights._gather = watched


def blocks_gathered(worker):
    """How many, and how many of them while another was in use."""
    seen = _last_loaded(worker).seen
    return len(seen), sum(seen)


def watch_tokens(worker, layer):
    network = _last_loaded(worker).patcher.model.diffusion_model
    network.get_submodule(layer).register_forward_pre_hook(
        lambda _, inputs: setattr(worker, "tokens", inputs[0].shape[-2])
    )


def tokens_seen(worker):
    return worker.tokens


def count_split_attention(worker):
    from comfy.ldm.modules.attention import REGISTERED_ATTENTION_FUNCTIONS as backends

    split, worker.calls = backends["split"], []
    backends["split"] = lambda *args, **kwargs: worker.calls.append(1) or split(*args, **kwargs)


def split_attention_calls(worker):
    return len(worker.calls)


def has_process_group(worker):
    return dist.is_initialized()


def graphs_compiled(worker):
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def gather_as_without_nccl(worker):
    _last_loaded(worker)._is_through_ram = True


def fill_the_device(worker):
    worker._make_room(float("inf"))


def compute_for_a_minute(worker):
    time.sleep(60)
