"""The guided sampler beside TPE and NSGA-II, over the same space and the same measurements."""

from typing import Any

import common
import referee
import yaml

import mpsearch
from mpsearch.demo import write_demo

BUILDS = {"guided": 15, "tpe": 150, "nsga2": 150}


def contest(label: str, experiment: dict[str, Any], seed: int) -> dict[str, Any]:
    """Each sampler's fastest trial within the budget is built again, and the three are timed in turns."""
    rows, models = {}, {}
    for sampler, builds in BUILDS.items():
        run = common.search(
            f"{label}-{sampler}", experiment | {"search": {"sampler": sampler, "trials": builds, "seed": seed}}
        )
        best = min((trial for trial in run["trials"] if trial["within_budget"]), key=lambda trial: trial["latency_ms"])
        again = mpsearch.open_run(run["folder"]).export(best["number"], run["folder"] / "fastest", progress=False)
        models[sampler] = again.folder / "best.onnx"
        rows[sampler] = {
            "builds": len(run["trials"]),
            "best_at": best["number"] + 1,
            "seconds": run["wall_seconds"],
            "layers": best["layers"],
        }
    for sampler, ms in referee.latencies(models, rounds=60).items():
        rows[sampler]["ms"] = ms
    return rows


def main() -> None:
    path = write_demo(common.WORK)
    demo = yaml.safe_load(path.read_text()) | {
        "model": str(common.DEMO),
        "data": {"images": str(path.parent / "images")},
    }
    results = {f"demo, seed {seed}": contest("demo", demo, seed) for seed in range(3)}
    common.publish(
        "samplers", results | {"liteseg, seed 0": contest("liteseg", common.camvid("liteseg", masks=False), 0)}
    )
