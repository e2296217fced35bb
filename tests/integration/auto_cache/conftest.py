import pytest


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    """An empty models/slipstream."""
    import folder_paths  # pytest reads this file before ComfyUI is chosen

    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "slipstream", ([], set()))
    return tmp_path / "slipstream"
