"""A profile that is learned on one prompt, size, shift, step count or cfg, and used on another."""

import logging
from dataclasses import replace

from comfy_extras.nodes_model_advanced import ModelSamplingFlux

from ....nodes.auto_cache import ApplyAutoCache
from ...console import markdown_table, say
from .cells import fewer_steps, sampled
from .profiles import learned_profile
from .subjects import Setting, Subject, subject

SPEEDUP = 4


def _shifted_for(job: Subject, pixels: int) -> Subject:
    return replace(job, model=ModelSamplingFlux().patch(job.model, 1.15, 0.5, pixels, pixels)[0])


def run_benchmark(seed: int) -> None:
    flux, wan = subject("demo-flux"), subject("demo-wan")
    on_flux = Setting("demo-flux", "simple", "euler", 28, seed)
    on_wan = Setting("demo-wan", "simple", "euler", 30, seed)
    cases = {
        "FLUX: the same job": (on_flux, flux, on_flux),
        "FLUX: one prompt": (on_flux, replace(flux, other_text=flux.other_text[:1]), on_flux),
        "FLUX: 64 px, used at 96": (on_flux, flux.at_side(8), on_flux),
        "FLUX: 128 px, used at 96": (on_flux, flux.at_side(16), on_flux),
        "FLUX: the shift of 512 px, used at 1024's": (on_flux, _shifted_for(flux, 512), on_flux),
        "FLUX: the shift of 1280 px, used at 1024's": (on_flux, _shifted_for(flux, 1280), on_flux),
        "FLUX: 24 steps, used at 28": (replace(on_flux, steps=24), flux, on_flux),
        "Wan: the same job": (on_wan, wan, on_wan),
        "Wan: one prompt": (on_wan, replace(wan, other_text=wan.other_text[:1]), on_wan),
        "Wan: cfg 3.5, used at 5": (on_wan, replace(wan, cfg=3.5), on_wan),
        "Wan: cfg 7, used at 5": (on_wan, replace(wan, cfg=7), on_wan),
    }
    logging.disable(logging.WARNING)
    rows, rivals = [], {}
    for name, (learning, job, use) in cases.items():
        say(name)
        model = subject(use.model).model
        if use not in rivals:
            plain = sampled(use, model)
            default = sampled(use, ApplyAutoCache.execute(model, SPEEDUP)[0])
            rivals[use] = plain, default.against(plain), fewer_steps(use, plain, default.calls)
        plain, *others = rivals[use]
        with learned_profile(learning, job) as profile:
            ours = sampled(use, ApplyAutoCache.execute(model, SPEEDUP, profile)[0]).against(plain)
        rows.append([name, *map(str, (ours, *others))])
    logging.disable(logging.NOTSET)
    print(markdown_table(["Learned on", "Profile", "Default policy", "Fewer steps"], rows))
    print(f"\nPSNR in dB on the demo models at speedup {SPEEDUP}, with the saving of work.")
