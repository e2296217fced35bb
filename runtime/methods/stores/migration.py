"""Turns the JSON of an older profile, Speed Up's file or plan into today's, by way of version 2.

A picture that followed a profile repeats exactly. The default policy has changed, so a picture
that followed it becomes the plain one, and a pin gets a quarter more evaluations.
"""

import json
import math
from statistics import fmean, median
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from ....cache_backends.deciding.learned import MOST_PICTURES, MOST_SCORES
from ....cache_backends.deciding.records import SCORED_PICTURES, SKETCH_SIZE, Fingerprint, Settings
from ....cache_backends.profiles.profile import Conditions
from ....cache_backends.profiles.stored import StoredEntry

Json = dict[str, Any]
NEVER = 1000.0  # No run misses by this many dB more than expected.


def profile(old: Json) -> Json:
    return _learned(_profile_2(old) if old["version"] == 1 else old)


def store(old: Json) -> Json:
    return {"weights": old["weights"]} | _learned(_store_2(old) if old["version"] == 1 else old)


def plan(old: Json) -> Json:
    parts = map(_part_2, old["stages"]) if old["version"] == 1 else old["parts"]
    return {"parts": [_part(each) for each in parts]}


def fingerprint_1(run: str, settings: Settings, target: float) -> Fingerprint:
    """A carried plan of version 1 holds for the `run` of this hash, or with none for all."""
    named = f"{settings.sampler} {settings.evaluations} {settings.start:.1f} {settings.cfg:.1f}"
    return Fingerprint(exact=f"{run} {named} {target:.0f}", sketch=(0.0,) * SKETCH_SIZE)


def _learned(old: Json) -> Json:
    scores = [
        each | {"settings": each["job"], "decibels": each["decibels"][:SCORED_PICTURES]}
        for each in old.get("scores", ())
        if each["kind"] != "shorter"
    ]
    pictures = [
        {
            "fingerprint": {"exact": p["key"], "sketch": np.add(p["prompt"], p["image"]).tolist()},
            "recipe": _recipe(p["recipe"], p["job"]["evaluations"], is_pin=False),
        }
        for p in old.get("pictures", ())[-MOST_PICTURES:]
    ]
    entries = old.get("entries", [])
    return {"entries": entries, "scores": scores[-MOST_SCORES:], "pictures": pictures}


def _part(old: Json) -> Json:
    part: Json = {"weights": old["weights"], "pins": [], **_learned(old)}
    for pin in old.get("pins", ()):
        count = len(pin["conditions"]["times"])
        part["pins"].append(pin | {"recipe": _recipe(pin["recipe"], count, is_pin=True)})
        if (run := pin.get("binds")) is not None:
            known_by = fingerprint_1(run, _settings(pin["conditions"]), pin["target"])
            recipe = _recipe(pin["recipe"], count, is_pin=not run)
            part["pictures"].append({"fingerprint": known_by.model_dump(), "recipe": recipe})
    return part


def _recipe(old: Json, count: int, is_pin: bool) -> Json:
    if old["kind"] == "profile":  # `more_above` also selects the planner's former positions.
        return old | {"more_above": NEVER if old.get("more_above") is None else old["more_above"]}
    evaluations = math.ceil(1.25 * old["evaluations"])
    if is_pin and evaluations < count:
        return {"kind": "default", "evaluations": evaluations}
    return {"kind": "plain", "evaluations": count}


def _settings(conditions: Json) -> Settings:
    return Settings.of(TypeAdapter(Conditions).validate_json(json.dumps(conditions)), size=0.0)


def _profile_2(old: Json) -> Json:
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


def _store_2(old: Json) -> Json:
    scores = [
        _score(lesson, each["kind"], each["evaluations"], map(_rounded, each["decibels"]), number)
        for lesson in old["lessons"]
        for number, each in enumerate(lesson.get("scores", ()))
        if each.get("is_held_out", True)  # A profile's score on its own pictures flatters it.
    ]
    entries = [lesson["profile"] for lesson in old["lessons"] if lesson.get("profile")]
    return {"weights": old["weights"], "entries": entries, "scores": scores}


def _part_2(stage: Json) -> Json:
    lesson, recipe = stage["lesson"], {name: stage[name] for name in ("kind", "evaluations")}
    if stage["kind"] == "profile":
        entry = StoredEntry.model_validate_json(json.dumps(lesson["profile"]))
        recipe |= {"entry": entry.name, "more_above": _more_above(stage, entry)}
    pin = {name: stage[name] for name in ("fidelity", "target")}
    pin |= {"conditions": lesson["conditions"], "recipe": recipe, "binds": stage["run"] or ""}
    return _store_2({"weights": stage["weights"], "lessons": [lesson]}) | {"pins": [pin]}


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
    conditions = holder["conditions"]
    return {
        "job": _settings(conditions).model_dump(),
        "picture": f"{conditions.get('steps')} {conditions['times'][0]} {number}",
        "kind": kind,
        "evaluations": evaluations,
        "decibels": [round(each, 2) for each in decibels],
    }


def _rounded(decibels: float) -> float:
    """Speed Up kept its scores as if pictures were not rounded to bytes."""
    square = 255**2 * 10 ** (-decibels / 10)
    return 10 * math.log10(255**2 / math.sqrt(square**2 + 2 * square / math.pi))
