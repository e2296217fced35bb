"""ComfyUI's models/slipstream folder, which holds calibrations and profiles."""

import os
from pathlib import Path

import folder_paths

FOLDER = "slipstream"


def folders() -> list[Path]:
    """Returns those that extra_model_paths.yaml adds, and then ComfyUI's own."""
    folder_paths.add_model_folder_path(FOLDER, os.path.join(folder_paths.models_dir, FOLDER))
    return list(map(Path, folder_paths.get_folder_paths(FOLDER)))
