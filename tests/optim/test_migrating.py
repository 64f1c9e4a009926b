"""Runs the schedules in docs/migrating.md, as written there, against BigDL's recorded rates."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch.optim import SGD, lr_scheduler

from tests.optim.cases import load

GUIDE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
ROWS = {
    name: (arguments.split(", "), code, interval)
    for name, arguments, code, interval in re.findall(
        r"^\| `(\w+)\((.*)\)` \| `(.*)` \| (step|epoch) \|$", GUIDE, re.MULTILINE
    )
}
CASES = {case["name"]: case for case in load("lr_schedules_bigdl")}


def scope(case):
    lr = case["options"]["lr"]
    return vars(lr_scheduler) | {
        "math": math,
        "opt": SGD([torch.zeros(1)], lr),
        "lr": lr,
        "steps_per_epoch": case["inputs"].get("steps_per_epoch"),
    }


def argument(name, value):
    if name == "f":
        return lambda epoch: epoch // value
    return [tuple(regime.values()) for regime in value] if name == "regimes" else value


def rates(scheduler, interval, case):
    inputs, found = case["inputs"], []
    metrics = iter(inputs.get("metric_after_epoch", []))
    for step in range(inputs["steps"]):
        if step and (interval == "step" or step % inputs["steps_per_epoch"] == 0):
            scheduler.step(*([next(metrics)] if "metric_after_epoch" in inputs else []))
        scheduler.optimizer.step()
        found.append(scheduler.optimizer.param_groups[0]["lr"])
    return found


def rates_by_table(case):
    kind, *values = case["options"]["schedule"].values()
    names, code, interval = ROWS[kind]
    values = values or [case["options"]["lr_decay"]]
    arguments = {name: argument(name, value) for name, value in zip(names, values, strict=True)}
    return rates(eval(code, scope(case) | arguments), interval, case)


@pytest.mark.parametrize("name", [name for name in CASES if not re.match("plateau|seq", name)])
def test_a_row_gives_bigdls_rates(name):
    assert rates_by_table(CASES[name]) == pytest.approx(CASES[name]["expected"]["lr"], rel=1e-7)


@pytest.mark.parametrize("name", ["plateau_min", "plateau_max_cooldown_floor"])
def test_plateau_cuts_first_with_bigdl_and_next_an_epoch_later(name):
    def cuts(lrs):
        by_epoch = lrs[:: CASES[name]["inputs"]["steps_per_epoch"]]
        return [e for e in range(1, len(by_epoch)) if by_epoch[e] < by_epoch[e - 1]]

    ours, bigdl = cuts(rates_by_table(CASES[name])), cuts(CASES[name]["expected"]["lr"])
    assert ours[:2] == [bigdl[0], bigdl[1] + 1]


def test_the_sequential_example():
    case = CASES["sequential_warmup_then_poly"]
    [code] = re.findall(r"```python\n(def warmup_then_poly.*?)```", GUIDE, re.DOTALL)
    names = scope(case) | {"w": 4, "delta": 0.05, "n": 15, "power": 2}
    exec(code, names)
    assert rates(names["scheduler"], "step", case) == pytest.approx(case["expected"]["lr"])
