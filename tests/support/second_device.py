"""A torch device that computes on the CPU but keeps a GPU's rules, for machines that have none.

As CUDA does, it refuses `.numpy()` and operations that mix its tensors with the CPU's, and it has
a random generator and timing events of its own. It counts each time that the host would wait for
it. It says nothing about kernels, streams or speed.
"""

import time

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

CPU, aten = torch.device("cpu"), torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {
    *(aten.index.Tensor, aten.index_put_.default),
    *(aten.index_put.default, aten._index_put_impl_.default),
}
READS = {
    *(aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default),
    *(aten.nonzero.default, aten.equal.default, aten.masked_select.default),
}
DRAWS = {aten.normal_.default, aten.uniform_.default}
FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    *(aten.linspace.default, aten.randn.generator),
)
GENERATOR = torch.Generator()
waits = []  # It gains an entry each time that the host waits.


class Event:
    def __init__(self, enable_timing):
        self.seconds = None

    def record(self, stream):
        self.seconds = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1000


class Module(_DummyBackendModule):
    """It stands where `torch.cuda` does."""

    Event = Event

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def current_stream(self, device):
        return None

    def synchronize(self, device=None):
        waits.append("synchronize")

    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed)

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)


_setup_privateuseone_for_python_backend("second", Module())
DEVICE = torch.device("second", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        self.held = held
        return self

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy. Use Tensor.cpu() first")
        return self.cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten._has_compatible_shallow_copy_type.default:  # `Module.to` asks this.
            return False
        kwargs = dict(kwargs or {})
        if op.overloadpacket in (aten.to, aten.type_as):  # Inference mode leaves these whole.
            return op.decompose(*args, **kwargs)
        checked = (args[0], *args[2:]) if op in INDEXING else (*args, *kwargs.values())
        if op not in COPIES and _is_on_the_cpu(checked):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        target = kwargs.get("device")
        leaves = target is not None and torch.device(target).type == "cpu"
        if op in COPIES:
            source = args[1] if op is aten.copy_.default else args[0]
            if type(source) is cls and (leaves or type(args[0]) is not cls):
                waits.append(op)
        elif op in READS:
            waits.append(op)
        if target is not None:
            kwargs["device"] = CPU
        held_args, held_kwargs = _held(args), {k: _held(v) for k, v in kwargs.items()}
        if op is aten.randn_like.default:
            result = aten.empty_like(*held_args, **held_kwargs).normal_(generator=GENERATOR)
        else:
            generator = {"generator": held_kwargs.get("generator") or GENERATOR}
            result = op(*held_args, **held_kwargs | (generator if op in DRAWS else {}))
        if op is aten.copy_.default:
            return args[0]
        if leaves:
            return result
        if not op._schema.is_mutable and type(result) is torch.Tensor:
            return cls(result)  # This is most operations, and the general way is slow.
        result = pytree.tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(op, args, kwargs, result)


def _held(value):
    if type(value) in (list, tuple):
        return [_held(item) for item in value]
    return value.held if type(value) is OnDevice else value


def _is_on_the_cpu(value):
    """CUDA lets a single number from the CPU into any operation."""
    if type(value) in (list, tuple):
        return any(map(_is_on_the_cpu, value))
    return type(value) is not OnDevice and torch.is_tensor(value) and value.ndim and value.numel()


def _factory(op):
    return lambda *args, **kwargs: OnDevice(op(*args, **kwargs | {"device": CPU}))


def _copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_library = torch.library.Library("aten", "IMPL")
for _op in FACTORIES:
    _library.impl(_op, _factory(_op), "PrivateUse1")
_library.impl(aten._copy_from.default, _copy_from, "PrivateUse1")


def move_comfyui_onto_it():
    """ComfyUI has no setting for a kind of device that it does not know."""
    import comfy.model_management as memory

    def plenty(device=None, torch_free_too=False, torch_total_too=False):
        return (2**35, 2**35) if torch_free_too or torch_total_too else 2**35

    memory.get_torch_device = memory.text_encoder_device = memory.vae_device = lambda: DEVICE
    memory.get_free_memory = memory.get_total_memory = plenty
    memory.vram_state = memory.VRAMState.NORMAL_VRAM

    # A back end in Python can have no `torch.Generator`, and no `torch.tensor` of its numbers.
    import comfy.k_diffusion.sampling as samplers

    noise, tensor = samplers.default_noise_sampler, torch.tensor

    def default_noise_sampler(x, seed=None):
        draw = noise(getattr(x, "held", x), seed)
        return lambda *sigmas: draw(*sigmas).to(x.device)

    def tensor_from_the_cpu(data, *args, **kwargs):
        return tensor(pytree.tree_map_only(OnDevice, torch.Tensor.cpu, data), *args, **kwargs)

    class TreeOnTheCpu(samplers.BatchedBrownianTree):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs | {"cpu": True})

    samplers.BatchedBrownianTree = TreeOnTheCpu
    samplers.default_noise_sampler, torch.tensor = default_noise_sampler, tensor_from_the_cpu
