"""Turns the JSON of version 1 of a profile, of Speed Up's file and of a plan into version 2."""

import json
import math
from statistics import fmean, median
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from ..profiles.profile import Conditions
from ..profiles.stored import StoredEntry
from .records import SKETCH_SIZE, Job

Json = dict[str, Any]


def profile(old: Json) -> Json:
    scores: list[Json] = []
    for entry in old["entries"]:
        learned_from = 0
        for trial in entry["trials"]:
            # Only a batch's size tells when the next picture's trials began.
            learned_from += trial["evaluations"] <= (scores[-1]["evaluations"] if scores else 0)
            leads = {"profile": 0}
            if trial.get("default_psnr") is not None and trial["psnr"] is not None:
                leads["default"] = trial["default_psnr"] - trial["psnr"]
            for kind, lead in leads.items() if trial.get("decibels") else ():
                decibels = [each + lead for each in trial["decibels"]]
                scores.append(_score(entry, kind, trial["evaluations"], decibels, learned_from))
    return {"entries": old["entries"], "scores": scores}


def store(old: Json) -> Json:
    scores = [
        _score(lesson, each["kind"], each["evaluations"], map(_rounded, each["decibels"]), number)
        for lesson in old["lessons"]
        for number, each in enumerate(lesson.get("scores", ()))
        if each.get("is_held_out", True)  # A profile's score on its own pictures flatters it.
    ]
    entries = [lesson["profile"] for lesson in old["lessons"] if lesson.get("profile")]
    return {"weights": old["weights"], "entries": entries, "scores": scores}


def plan(old: Json) -> Json:
    return {"parts": [_part(stage) for stage in old["stages"]]}


def _part(stage: Json) -> Json:
    lesson, recipe = stage["lesson"], {name: stage[name] for name in ("kind", "evaluations")}
    if stage["kind"] == "profile":
        entry = StoredEntry.model_validate_json(json.dumps(lesson["profile"]))
        recipe |= {"entry": entry.name, "more_above": _more_above(stage, entry)}
    pin = {name: stage[name] for name in ("fidelity", "target")}
    pin |= {"conditions": lesson["conditions"], "recipe": recipe, "binds": stage["run"] or ""}
    return store({"weights": stage["weights"], "lessons": [lesson]}) | {"pins": [pin]}


def _more_above(stage: Json, entry: StoredEntry) -> float:
    """Version 1 did not store this, and a hard picture depends on it. The constants are its own."""
    scores = [each for each in stage["lesson"]["scores"] if each["kind"] == "profile"]
    known, simulated = np.array(stage["lesson"]["simulated"]).T
    values, is_smooth = [], entry.roughness is not None and entry.roughness[0] < 0.005**2
    for score in scores:
        budgets = np.array([score["evaluations"], stage["evaluations"]])
        least = np.diff(20 * np.log10(budgets / (len(entry.conditions.times) - budgets)))[0]
        least = min(least, 8 * (1 + is_smooth))
        change = np.diff(np.interp(budgets, known, np.maximum.accumulate(simulated)))[0]
        change = max(0.8 * change, least) if least > 0 else min(1.15 * change, least)
        values += [each + change - 3 * (not score["is_held_out"]) for each in score["decibels"]]
    usual = [each["difficulty"] for each in scores if each["difficulty"] is not None]
    mean = fmean(np.clip(values, median(values) - 12, median(values) + 4))
    return mean - 9 - stage["target"] + fmean(usual or [0])


def _score(holder: Json, kind: str, evaluations: int, decibels: Any, number: int) -> Json:
    """Version 1 kept no prompt, size or extras, so the first picture of any job is audited."""
    conditions = TypeAdapter(Conditions).validate_json(json.dumps(holder["conditions"]))
    return {
        "job": Job.of(conditions, size=0.0, extras="").model_dump(),
        "prompt": [0.0] * SKETCH_SIZE,
        "picture": f"{conditions.steps} {conditions.times[0]} {number}",
        "kind": kind,
        "evaluations": evaluations,
        "learned_from": max(1, number) * (kind == "profile"),
        "decibels": [round(each, 2) for each in decibels][:8],
    }


def _rounded(decibels: float) -> float:
    """Speed Up kept its scores as if pictures were not rounded to bytes."""
    square = 255**2 * 10 ** (-decibels / 10)
    return 10 * math.log10(255**2 / math.sqrt(square**2 + 2 * square / math.pi))
