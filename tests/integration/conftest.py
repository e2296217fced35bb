import pytest
import torch


@pytest.fixture(scope="session")
def models():
    from support import models  # not at the top: pytest reads this file before ComfyUI is chosen

    return models


@pytest.fixture(params=["teacache", "cache_dit"])
def cached(request, models):
    """Each cache node, set so that it skips whenever its limits allow."""
    return getattr(models, request.param)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def flux(dtype, models):
    return models.shared_model("flux", dtype)


@pytest.fixture
def wan(dtype, models):
    return models.shared_model("wan", dtype)


@pytest.fixture(params=["flux", "wan"])
def model(request, dtype, models):
    return models.shared_model(request.param, dtype)
