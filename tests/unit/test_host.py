import errno
import hashlib
import io
import os
import tarfile

import pytest

from slipstream.harness import host
from slipstream.harness.cli import run_command
from slipstream.harness.errors import HarnessError


def folder_like_comfyui(path):
    (path / "comfy").mkdir(parents=True)
    (path / "main.py").touch()
    return path.resolve()


@pytest.fixture
def archive(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        for name in ("a/setup.py", "a/vendor/ComfyUI/main.py", "a/vendor/other/x.py"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    return tmp_path / "a.tar.gz"


def test_only_comfyui_is_unpacked(archive, tmp_path):
    host.unpack_comfyui(archive, hashlib.sha256(archive.read_bytes()).hexdigest(), tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").rglob("*")] == ["main.py"]


def test_another_hash_unpacks_nothing(archive, tmp_path):
    with pytest.raises(HarnessError, match="not the pinned"):
        host.unpack_comfyui(archive, "0" * 64, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_given_comfyui_comes_before_the_one_around_the_pack(tmp_path, monkeypatch):
    around, given = (folder_like_comfyui(tmp_path / name) for name in ("around", "given"))
    monkeypatch.delenv("SLIPSTREAM_COMFYUI", raising=False)
    monkeypatch.setattr(host, "PACK_ROOT", around / "custom_nodes" / "slipstream")
    assert host.find_host().root == around
    assert host.find_host(given).root == given


def test_a_portable_installs_python_is_found(tmp_path):
    root = folder_like_comfyui(tmp_path / "ComfyUI")
    (tmp_path / "python_embeded").mkdir()
    (tmp_path / "python_embeded" / "python.exe").touch()
    assert host.find_host(root).python == root.parent / "python_embeded" / "python.exe"


def test_a_folder_that_is_not_comfyui(tmp_path):
    with pytest.raises(HarnessError, match="is not a ComfyUI folder"):
        host.find_host(tmp_path)


def test_where_no_link_can_be_made_the_pack_is_copied_and_that_is_said(
    tmp_path, monkeypatch, capsys
):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Not on this drive")

    monkeypatch.setattr(
        "_winapi.CreateJunction" if os.name == "nt" else "pathlib.Path.symlink_to", refuse
    )
    root = folder_like_comfyui(tmp_path)
    assert run_command(["link", str(root)]) == 0
    assert "(Not on this drive), so" in capsys.readouterr().out
    pack = root / "custom_nodes" / "slipstream"
    assert (pack / "web" / "extension.js").is_file() and not (pack / ".venv").exists()
