"""Where in its schedule a sampler is, and what kind of sampler it is."""

import re

import torch

# These choose their own sigmas, so their callbacks are not the schedule's steps.
OFF_SCHEDULE = ("dpm_fast", "dpm_adaptive")
NOISE_INJECTING = re.compile(r"ancestral|sde|ddpm|lcm|seeds|sa_solver")


class Schedule:
    def __init__(self, sampler: object, sigmas: torch.Tensor, sigma_max: float) -> None:
        function = getattr(sampler, "sampler_function", type(sampler))
        name = getattr(function, "__name__", type(function).__name__)
        self.sampler = name.removeprefix("sample_").removesuffix("_function")
        self.sigmas: list[float] = sigmas.tolist()  # This is a copy, since uni_pc changes them.
        self._sigma_max = sigma_max
        self.calls_back_each_step = self.sampler not in OFF_SCHEDULE
        self.is_core = str(getattr(function, "__module__", "")).startswith("comfy.")
        options = getattr(sampler, "extra_options", {})
        named = NOISE_INJECTING.search(self.sampler) is not None
        self.injects_noise = options.get("eta", int(named)) > 0 or options.get("s_churn", 0) > 0

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def is_whole(self) -> bool:
        return self.sigmas[0] >= 0.99 * self._sigma_max and self.sigmas[-1] == 0

    @property
    def is_padded(self) -> bool:
        """RES4LYF's chained samplers get the whole schedule between zeros, and run a part of it."""
        return 0 in self.sigmas[:-1]

    def keep(self, first_sigma: float, last_sigma: float = 0.0) -> None:
        """Keeps only the steps from the first evaluation's sigma to the last one's."""
        given = self.sigmas
        first = min(range(self.steps), key=lambda index: abs(given[index] - first_sigma))
        ends = (i for i in range(first + 1, len(given)) if given[i] <= 0.9999 * last_sigma)
        self.sigmas = given[first : next(ends, self.steps) + 1]

    def step_of(self, sigma: torch.Tensor, callbacks: int) -> int:
        """Returns the first step that starts at or below `sigma`."""
        if self.is_core and self.calls_back_each_step:
            step = callbacks  # It is the same number, and needs no wait for the device.
        else:
            value = float(sigma) * 1.0001
            step = sum(start > value for start in self.sigmas)
        return min(step, self.steps - 1)
