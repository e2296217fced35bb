"""Fetches real pretrained weights: the CIFAR-10 model of Ho, Jain and Abbeel (arXiv:2006.11239).

Google publishes it under Apache-2.0. It is a UNet of 36M parameters, and takes no prompt.
"""

from pathlib import Path

from ..errors import HarnessError

REPOSITORY, REVISION = "google/ddpm-cifar10-32", "267b167dc01f0e4e61923ea244e8b988f84deb80"
FILES = ("config.json", "diffusion_pytorch_model.safetensors")
CREDIT = f"{REPOSITORY} (Ho, Jain and Abbeel, 2020; Apache-2.0)"
KINDS = ("flow", "eps", "large")


def pretrained_folder() -> Path:
    """Returns the weights' folder in Hugging Face's cache. Only the first call needs a network."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(REPOSITORY, name, revision=REVISION) for name in FILES]
    except Exception as error:  # the hub's versions raise those of different HTTP libraries
        cause = str(error).strip().partition("\n")[0]
        raise HarnessError(
            f"Could not download the real weights, {REPOSITORY} (143 MB), from Hugging Face. "
            f"They need a network the first time. {cause}"
        ) from error
    return Path(paths[0]).parent
