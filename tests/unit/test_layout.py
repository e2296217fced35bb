"""The limits on the code and the docs that import-linter does not hold."""

import re
from collections import Counter

from slipstream.harness.host import PACK_ROOT

PACK = ("nodes", "runtime", "cache_backends")


def modules(*folders):
    found = (path for folder in folders for path in (PACK_ROOT / folder).rglob("*.py"))
    return [path for path in found if path.name != "__init__.py"]


def test_no_folder_has_more_than_twelve_modules():
    counts = Counter(path.parent for path in modules(*PACK, "harness", "tests"))
    assert {folder: count for folder, count in counts.items() if count > 12} == {}


def test_the_pack_has_under_25_any_in_1000_lines():
    text = "".join(path.read_text(encoding="utf-8") for path in modules(*PACK))
    assert len(re.findall(r"\bAny\b", text)) < 0.025 * text.count("\n")


def test_the_diagram_has_every_folder():
    page = (PACK_ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    drawn = set(re.findall(r'\["(\w+)/', page.split("```")[1]))
    runtime = {path.parent.name for path in PACK_ROOT.glob("runtime/*/__init__.py")}
    assert drawn == {*PACK, "harness", *runtime}


def test_the_docs_are_short_and_their_links_lead_somewhere():
    pages = [PACK_ROOT / "README.md", *PACK_ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 10_000
    for page in pages:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / (name or page.name)
            assert target.is_file(), link
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles], (
                link
            )
