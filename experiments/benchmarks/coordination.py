"""How much of a trial is the study's database. MPSEARCH_TEST_POSTGRES holds the URL of one to write to."""

import os
import uuid

import common
import numpy as np


def main() -> None:
    results = {}
    for storage in ("study.db", "PostgreSQL"):
        shared = (
            {"storage": os.environ["MPSEARCH_TEST_POSTGRES"], "study": uuid.uuid4().hex}
            if storage == "PostgreSQL"
            else {}
        )
        experiment = common.camvid("lraspp", masks=False, **shared)
        trials = common.search("coordination", experiment)["trials"]
        # From the end of one trial to the end of the next, once the sensitivities have been measured.
        whole = np.diff([trial["seconds"] for trial in trials])[2:]
        work = np.array([trial["planning_seconds"] + trial["measuring_seconds"] for trial in trials])[3:]
        results[storage] = {
            "trial_seconds": float(whole.mean()),
            "coordination_seconds": float((whole - work).mean()),
            "share": float(1 - work.sum() / whole.sum()),
        }
    common.publish("coordination", results)
