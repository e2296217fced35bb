"""The libraries that single nodes need, and what to tell a user who lacks a working one."""

import importlib
import sys
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType

import torch

# ComfyUI breaks if these move apart, so every command that we give pins them where they are.
COMFYUI_PACKAGES = ("torch", "transformers", "huggingface-hub", "numpy")


@dataclass(frozen=True)
class Library:
    name: str
    versions: str
    module: str
    least_torch: str = "0"
    needs_distributed: bool = False
    also_upgrade: tuple[str, ...] = ()  # what it imports, and is the likelier fault

    def load(self, node: str) -> ModuleType:
        self.check(node)
        try:
            return importlib.import_module(self.module)
        except Exception as error:  # libraries that do not fit each other fail in any way
            raise RuntimeError(
                f"{node} needs {self.name}, which is installed but fails to load "
                f"({type(error).__name__}: {error}). To get versions that fit your ComfyUI, "
                f"{self._remedy('--upgrade', *self.also_upgrade)}"
            ) from error

    def check(self, node: str) -> None:
        if self.needs_distributed:
            require_distributed(node)
        if not _fits(_installed("torch") or torch.__version__, f">={self.least_torch}"):
            raise RuntimeError(
                f"{node} needs torch {self.least_torch} or newer for {self.name}, and this ComfyUI "
                f"has {torch.__version__}. Update torch as ComfyUI's README says for your GPU, or "
                "use Apply Auto Cache or Apply TeaCache."
            )
        found = _installed(self.name)
        if found is None or not _fits(found, self.versions):
            state = f"this ComfyUI has {found}" if found else "it is not installed"
            raise RuntimeError(
                f"{node} needs {self.name}{self.versions}, and {state}. To add it, {self._remedy()}"
            )

    def _remedy(self, *options: str) -> str:
        pins = (f"{name}=={found}" for name in COMFYUI_PACKAGES if (found := _installed(name)))
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        words = [python, "-m pip install", *options, f'"{self.name}{self.versions}"', *pins]
        return f"close ComfyUI and run:\n{' '.join(words)}"


def require_distributed(node: str) -> None:
    if not torch.distributed.is_available():
        raise RuntimeError(
            f"{node} needs torch.distributed, which this build of torch lacks, as AMD's older "
            "ones for Windows do. Update torch as ComfyUI's README says for your GPU, or use Speed "
            "Up, Apply Auto Cache or Apply TeaCache."
        )


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _fits(version: str, versions: str) -> bool:
    from packaging.specifiers import SpecifierSet  # here, so that the pack loads without it

    return SpecifierSet(versions).contains(version, prereleases=True)


CACHE_DIT = Library("cache-dit", ">=1.5,<1.6", "cache_dit.caching", "2.7.1", True, ("diffusers",))
GGUF = Library("gguf", ">=0.17", "gguf")
GGUF_KERNELS = Library("diffusers", ">=0.36,<0.45", "diffusers.quantizers.gguf.utils")
CACHETOOLS = Library("cachetools", ">=5.3", "cachetools")
XXHASH = Library("xxhash", ">=3.4", "xxhash")
RAY = Library("ray", ">=2.52", "ray")  # the first with token authentication
