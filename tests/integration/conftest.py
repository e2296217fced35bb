import pytest
import torch


@pytest.fixture(scope="session")
def models():
    from support import models  # not at the top: pytest reads this file before ComfyUI is chosen

    return models


@pytest.fixture(params=["teacache", pytest.param("cache_dit", marks=pytest.mark.same_hooks)])
def cached(request, models):
    """Each cache node, set so that it skips whenever its limits allow."""
    return getattr(models, request.param)


@pytest.fixture(
    params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.same_hooks)],
    ids=["fp32", "bf16"],
)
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


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    """Gives an empty models/slipstream."""
    import folder_paths

    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path / "temp"))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "slipstream", ([], set()))
    return tmp_path / "slipstream"
