"""What stopping a trial early saves: the seconds that a search spends measuring, with it and without."""

import tempfile
from unittest import mock

import common

import mpsearch
from mpsearch.evaluate import evaluator

# TPE's first plans are random, so one seed gives both runs the same ones.
SEARCHES = {"guided": {}, "tpe, 10 trials": {"sampler": "tpe", "trials": 10}}


def main() -> None:
    results = {}
    for name, search in SEARCHES.items():
        for label, checkpoints in (("with", evaluator.CHECKPOINTS), ("without", ())):
            with tempfile.TemporaryDirectory() as folder, mock.patch.object(evaluator, "CHECKPOINTS", checkpoints):
                experiment = common.camvid("lraspp", masks=False, search=search, output=folder)
                trials = mpsearch.run(progress=False, **experiment).summary["trials"]
            results[f"{name}, {label}"] = {
                "trials": len(trials),
                "images": sum(trial["images"] for trial in trials),
                "measuring_seconds": sum(trial["measuring_seconds"] for trial in trials),
            }
    common.publish("stopping", results)
