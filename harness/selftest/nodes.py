"""Samples with each node on a tiny FLUX with random weights. Each check returns what it saw."""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher

from ...nodes.auto_cache import ApplyAutoCache
from ...nodes.cache_dit import ApplyCacheDiT
from ...nodes.encode_cache import EncodeCache
from ...nodes.learn_profile import LearnProfile
from ...nodes.measure_fidelity import MeasureFidelity
from ...nodes.parallel.parallel_vae_loader import ParallelVAELoader
from ...nodes.parallel.sequence_parallel_loader import SequenceParallelLoader
from ...nodes.speed_up import SpeedUp
from ...nodes.step_timing import StepTiming
from ...nodes.teacache import ApplyTeaCache
from ...nodes.timing_report import TimingReport
from ...runtime.devices import with_its_siblings
from ...runtime.reporting import journal
from ...runtime.reporting.records import RunReport
from ..demo import architectures, sampling
from ..demo.standins import encoders
from .page import Part, Skipped, require

STEPS, FILE = 16, "slipstream-selftest.safetensors"
WORKER_SECONDS = 60
# As a share of the plain latent's length. A cache that has gone wrong is off by about 1.
LARGEST_CACHE_ERROR, LARGEST_ROUNDING = 0.2, 0.02
# By node: how to put it on a model, and the values of its input that turn it off and on.
CACHES: dict[str, tuple[Callable[[ModelPatcher, float], ModelPatcher], float, float]] = {
    "Apply Auto Cache": (lambda m, value: ApplyAutoCache.execute(m, value)[0], 1, 2),
    "Apply TeaCache": (lambda m, value: ApplyTeaCache.execute(m, rel_l1_thresh=value)[0], 0, 10),
    "Apply Cache-DiT": (lambda m, value: ApplyCacheDiT.execute(m, rdt=value)[0], 0, 0.99),
}


def _sample(model: ModelPatcher, seed: int = 0) -> torch.Tensor:
    return sampling.sample(model, torch.zeros(1, 16, 8, 8), STEPS, seed=seed, cfg=2)


def _last_run() -> RunReport:
    return journal.current_runs()[-1]


def _error(result: torch.Tensor, plain: torch.Tensor, largest: float) -> str:
    error = float((result - plain).float().norm() / plain.float().norm())
    require(error <= largest, f"it is {error:.1%} off the plain result, over {largest:.0%}")
    return f"{error:.2%} off the plain result"


class NodeChecks:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._model = scratch, cache(self._load)

    def parts(self) -> dict[str, Part]:
        return {
            **{name: partial(self._cache, name) for name in CACHES},
            "Speed Up": self._speed_up,
            "Learn Auto Cache Profile": self._learning,
            "Measure Fidelity": self._fidelity,
            "Per-Step Timing and Timing Report": self._timing,
            "Per-Image Encode Cache": self._encode_cache,
        }

    def worker_parts(self) -> dict[str, Part]:
        return {"Sequence-Parallel Loader": self._workers, "Parallel VAE Loader": self._vae}

    def _load(self) -> ModelPatcher:
        torch.manual_seed(0)
        architectures.save(architectures.flux(256, 2, 2), self._file("diffusion_models"))
        return comfy.sd.load_diffusion_model(str(self._file("diffusion_models")))

    def _file(self, kind: str) -> Path:
        (self._scratch / kind).mkdir(exist_ok=True)
        folder_paths.add_model_folder_path(kind, str(self._scratch / kind), is_default=True)
        return self._scratch / kind / FILE

    def _skipping(self, model: ModelPatcher, seed: int = 0) -> str:
        result, run = _sample(model, seed), _last_run()
        message = run["cache"]["message"] if run["cache"] else "no cache ran"
        require(run["calls_reused"] > 0 and "Warning" not in message, message)
        error = _error(result, _sample(self._model(), seed), LARGEST_CACHE_ERROR)
        return f"{run['calls_reused']} of {run['calls']} calls reused, {error}"

    def _cache(self, name: str) -> str:
        (apply, off, on), model = CACHES[name], self._model()
        require(_sample(apply(model, off)).equal(_sample(model)), "it changes the result when off")
        return f"Exact when off. When on, {self._skipping(apply(model, on))}."

    def _speed_up(self) -> str:
        model = self._model()
        fast = SpeedUp.execute(model, encoders.image_vae(32, 1), 25)[0]
        require(_sample(fast, 1).equal(_sample(model, 1)), "its first picture is not the plain one")
        for queue in range(2, 9):  # It decides by itself how many checks come first.
            result = _sample(fast, queue)
            if _last_run()["calls_reused"]:
                break
        require(_sample(fast, queue).equal(result), "a seed does not repeat its picture")
        skipping = self._skipping(fast, queue)
        return f"Exact while it checks, and a seed repeats. On queue {queue}, {skipping}."

    def _learning(self) -> str:
        model = self._model()
        for seed in (1, 2):
            watched = _sample(LearnProfile.execute(model, "selftest")[0], seed)
            require(watched.equal(_sample(model, seed)), "it changes the result while it learns")
        fast = self._skipping(ApplyAutoCache.execute(model, 4, "selftest")[0])
        return f"Exact while it learns. With the profile, {fast}."

    def _fidelity(self) -> str:
        fast = ApplyAutoCache.execute(self._model(), 2)[0]
        result = _sample(MeasureFidelity.execute(fast, encoders.image_vae(32, 1))[0])
        report = json.loads(json.dumps(_last_run()))["fidelity"]
        require(not report["warning"], report["message"])
        require(result.equal(_sample(fast)), "it changes the result")
        return f"Exact. It measured {report['psnr']} dB."

    def _timing(self) -> str:
        plain = _sample(self._model())
        journal.current_runs()
        require(_sample(StepTiming.execute(self._model())[0]).equal(plain), "it changes the result")
        (run,) = json.loads(TimingReport.execute(None)[0])["runs"]
        times = run["denoise_step_ms"]
        adds_up = len(times) == STEPS and min(times) > 0 and sum(times) <= 1.001 * run["total_ms"]
        require(adds_up, f"the steps took {times} ms, of {run['total_ms']} in all")
        return f"Exact. {STEPS} steps in {run['total_ms']:.0f} ms, by {run['device']['clock']}."

    @torch.inference_mode()
    def _encode_cache(self) -> str:
        vae, picture = encoders.image_vae(32, 1), torch.rand(1, 32, 32, 3)
        cached = EncodeCache.execute(vae)[0]
        journal.current_tallies()
        first, second = cached.encode(picture), cached.encode(picture)
        (tally,) = journal.current_tallies()
        require(tally["hits"] == 1 and first.equal(second), tally["message"])
        return f"The second encoding was reused, {_error(second, vae.encode(picture), 1e-6)}."

    def _workers(self) -> str:
        plain, devices = _sample(self._model()), _two_ranks()
        model = SequenceParallelLoader.execute(FILE, devices=devices, timeout=WORKER_SECONDS)[0]
        self._keeps_the_workers = model  # The VAE then need not start them again.
        return f"On {devices}, {_error(_sample(model), plain, LARGEST_ROUNDING)}."

    @torch.inference_mode()
    def _vae(self) -> str:
        devices, path = _two_ranks(), self._file("vae")
        encoders.save_random(encoders.wan_vae(16), path)
        whole = comfy.sd.VAE(comfy.utils.load_torch_file(str(path)))
        spread = ParallelVAELoader.execute(FILE, devices, WORKER_SECONDS)[0]
        latent = torch.randn(1, 16, 2, 8, 4)
        error = _error(spread.decode(latent), whole.decode(latent), LARGEST_ROUNDING)
        return f"On {devices}, {error}."


def _two_ranks() -> str:
    """With one GPU, both ranks share it."""
    device = comfy.model_management.get_torch_device()
    if device.type not in ("cpu", "cuda"):
        raise Skipped(f"workers run on CUDA or the CPU, and this is {device.type}")
    return ",".join(map(str, (with_its_siblings(device) * 2)[:2]))
