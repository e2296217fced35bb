"""Reads a --cases file, which has a row of --set values for each request."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from ..api.client import Prompt
from ..errors import HarnessError
from ..graphs.edits import overridden

Cases = dict[str, list[str]]  # It maps a row's place in the file to its --set values.
FORM = "Give CSV with a header such as KSampler.cfg, or JSON Lines with such keys"


def read_cases(path: Path | None) -> Cases:
    """With no file there is one case, which changes nothing."""
    if path is None:
        return {"": []}
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise HarnessError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    rows = _json_lines(text, path) if text.lstrip().startswith("{") else _csv_rows(text, path)
    if not rows:
        raise HarnessError(f"{path} has no case. {FORM}.")
    return {
        f"{path}, line {number}": [f"{name.strip()}={value}" for name, value in row.items()]
        for number, row in rows.items()
    }


def prompts_for(prompt: Prompt, cases: Cases, object_info: dict[str, Any]) -> list[Prompt]:
    prompts = []
    for place, values in cases.items():
        try:
            prompts.append(overridden(prompt, values, object_info))
        except HarnessError as error:
            raise HarnessError(f"{place}: {error}") from error
    return prompts


def _json_lines(text: str, path: Path) -> dict[int, dict[str, str]]:
    rows = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            pairs = json.loads(line).items() if line.strip() else ()
        except (ValueError, AttributeError) as error:
            raise HarnessError(f"{path}, line {number} is not one JSON object. {FORM}.") from error
        given = ((name, value) for name, value in pairs if value is not None)
        if row := {k: v if isinstance(v, str) else json.dumps(v) for k, v in given}:
            rows[number] = row
    return rows


def _csv_rows(text: str, path: Path) -> dict[int, dict[str, str]]:
    """An empty cell leaves the workflow's own value."""
    lines = list(io.StringIO(text, newline=None))
    # Spreadsheets in much of the world put semicolons between cells, and a header has no prose.
    header = next((line for line in lines if line.strip(",;\t \n")), "")
    reader = csv.reader(lines, delimiter=max(",;\t", key=header.count), strict=True)
    try:
        numbered = [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise HarnessError(f"{path}, line {reader.line_num}: {error}. Close its quotes.") from error
    table = {number: cells for number, cells in numbered if "".join(cells).strip()}
    first = min(table, default=0)
    names, rows = [name.strip() for name in table.pop(first, [])], {}
    if wrong := [name for name in names if name and ("." not in name or names.count(name) > 1)]:
        cause = "is there twice" if "." in wrong[0] else "is not of the form NODE.INPUT"
        raise HarnessError(f"{path}, line {first}: the column {wrong[0]!r} {cause}. {FORM}.")
    for number, cells in table.items():
        named = dict(enumerate(names))
        filled = {index: cell.strip() for index, cell in enumerate(cells) if cell.strip()}
        if len(cells) < len(list(filter(None, names))) or not all(map(named.get, filled)):
            raise HarnessError(
                f"{path}, line {number} does not have the header's cells. Put a text that holds "
                "a comma in quotes."
            )
        rows[number] = {names[index]: cell for index, cell in filled.items()}
    return rows
