"""Runs benchmarks and writes their figures to results/benchmarks: `python experiments/benchmarks/run.py [NAME...]`.

docs/benchmarks.md says what each one needs. Nothing else should run on the machine meanwhile.
"""

import importlib
import sys

import common

ON_CPU = {
    "peers": "compare.main",
    "openvino": "compare.main_openvino",
    "ablation": "ablation.main",
    "stopping": "stopping.main",
    "samplers": "samplers.main",
    "budget": "budget.main",
    "scale": "scale.main",
    "deep": "scale.main_deep",
    "others": "others.main",
    "untuned": "untuned.main",
}
ON_REQUEST = {
    "coordination": "coordination.main",
    "gpu": "gpu.main",
    "predictions": "gpu.main_predictions",
    "frames": "gpu.main_frames",
}

if __name__ == "__main__":
    common.WORK.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or ON_CPU:
        module, function = (ON_CPU | ON_REQUEST)[name].split(".")
        getattr(importlib.import_module(module), function)()
