"""Look-alikes of other packs' samplers, pipes, bundles and caches."""

import nodes

SAMPLING = {
    "positive": ("CONDITIONING",),
    "latent_image": ("LATENT",),
    "seed": ("INT", {"default": 1}),
    "steps": ("INT", {"default": 20}),
}


class Steady:
    CATEGORY, FUNCTION, RETURN_TYPES, TAKES = "test", "run", ("LATENT",), ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict(cls.TAKES)}


def sampled(model, positive, latent_image, seed, steps, **options):
    how = (seed, steps, 1.0, "euler", "simple", positive, positive, latent_image)
    return nodes.common_ksampler(model, *how, **options)


class TwoExperts(Steady):
    TAKES = (("model_high", ("MODEL",)), ("model_low", ("MODEL",)), *SAMPLING.items())

    def run(self, model_high, model_low, latent_image, **job):
        half = job["steps"] // 2
        (latent,) = sampled(model_high, latent_image=latent_image, last_step=half, **job)
        return sampled(model_low, latent_image=latent, start_step=half, disable_noise=True, **job)


class Tiles(Steady):
    TAKES = (("model", ("MODEL",)), *SAMPLING.items(), ("tiles", ("INT", {"default": 2})))

    def run(self, tiles, seed, **job):
        return [sampled(seed=seed + tile, **job) for tile in range(tiles)][-1]


class ToPipe(Steady):
    RETURN_TYPES, TAKES = ("BASIC_PIPE",), (("model", ("MODEL",)),)

    def run(self, model):
        return (model,)


class PipeDetailer(Steady):
    TAKES = (("pipe", ("BASIC_PIPE",)), *SAMPLING.items())

    def run(self, pipe, **job):
        return sampled(pipe, denoise=0.5, **job)


class Context(Steady):
    RETURN_TYPES = ("RGTHREE_CONTEXT", "MODEL", "VAE", "LATENT", "IMAGE")
    NAMES = ("base_ctx", "model", "vae", "latent", "images")

    @classmethod
    def INPUT_TYPES(cls):
        return {"optional": {k: (v,) for k, v in zip(cls.NAMES, cls.RETURN_TYPES, strict=True)}}

    def run(self, base_ctx=None, **given):
        own = (base_ctx or {}) | given
        return own, *map(own.get, self.NAMES[1:])


class SpectrumApplyFlux(Steady):
    RETURN_TYPES, TAKES = ("MODEL",), (("model", ("MODEL",)),)

    def run(self, model):
        return (model,)


class AnythingEverywhere(Steady):
    RETURN_TYPES = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"optional": {"anything": ("*",)}}
