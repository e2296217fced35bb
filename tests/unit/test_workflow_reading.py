import json

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from slipstream.harness.errors import HarnessError
from slipstream.harness.workflow import read_workflow


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"nodes": [', "not valid JSON"),
        (b"\xff\xd8\xff\xe0JFIF", "not valid JSON, or a picture"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[1, 2]", "not a ComfyUI workflow"),
        (
            b'{"1": {"class_type": "A", "inputs": {}}, "2": {"inputs": {}}}',
            "entry '2' lacks class_type",
        ),
        (b"\x89PNG\r\n\x1a\ncut off", "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_their_cause(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(HarnessError, match=message):
        read_workflow(tmp_path / "file")


def test_an_oversized_file(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(200_000_000)
    with pytest.raises(HarnessError, match="over 64 MB"):
        read_workflow(tmp_path / "model.safetensors")


def test_a_missing_file(tmp_path):
    with pytest.raises(HarnessError, match=r"Cannot read .*gone\.json"):
        read_workflow(tmp_path / "gone.json")


def test_a_png_with_only_the_ui_workflow_and_one_with_none(tmp_path):
    workflow, info = {"nodes": [], "links": []}, PngInfo()
    info.add_text("workflow", json.dumps(workflow))
    Image.new("RGB", (4, 4)).save(tmp_path / "with.png", pnginfo=info)
    Image.new("RGB", (4, 4)).save(tmp_path / "without.png")
    assert read_workflow(tmp_path / "with.png") == workflow
    with pytest.raises(HarnessError, match="holds no workflow"):
        read_workflow(tmp_path / "without.png")
