"""mpsearch beside its peers on the CPU: the same images, and the same code to score and time every model."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import common
import referee
from peers import STATIC_METHODS

CPU_PEERS = (*(f"static-{method}" for method in STATIC_METHODS), "nncf-plain", "nncf-accuracy")
OPENVINO_PEERS = ("openvino-fp32", "openvino-nncf")
CAP_SECONDS = 1200
BUDGETS = {"label_free": 0.03, "with_masks": 0.01}


def make_peer(peer: str, name: str, python: str) -> tuple[Path, float]:
    """A peer's model and the seconds that it took. They are kept, since NNCF needs half an hour for the four."""
    model = common.WORK / f"{name}.{peer}.{'xml' if peer in OPENVINO_PEERS else 'onnx'}"
    record = model.with_suffix(".json")
    if not record.exists():
        try:
            subprocess.run(
                [python, Path(__file__).with_name("peers.py"), peer, name, model], check=True, timeout=CAP_SECONDS
            )
        except subprocess.TimeoutExpired:
            record.write_text(json.dumps({"seconds": CAP_SECONDS}))
    return model, json.loads(record.read_text())["seconds"]


def one_model(name: str, rivals: tuple[str, ...]) -> dict[str, Any]:
    peers = {peer: make_peer(peer, name, os.environ.get("PEERS_PYTHON", sys.executable)) for peer in rivals}
    runs = {kind: common.search(f"{name}-{kind}", common.camvid(name, masks=kind == "with_masks")) for kind in BUDGETS}
    models = {"FP32": referee.source(name)} | {peer: path for peer, (path, _) in peers.items() if path.exists()}
    ours = {f"mpsearch {kind}": run["folder"] / "best.onnx" for kind, run in runs.items()}

    paths = referee.files("images")
    reference, times = referee.predict(models["FP32"], paths), referee.latencies(models | ours)
    rows = {}
    for key, path in (models | ours).items():
        scored = common.WORK / f"{name}.{key}.losses.json"  # a peer's model is kept, and so are its losses
        if key not in peers or not scored.exists():
            scored.write_text(json.dumps(referee.losses(path, paths, reference)))
        rows[key] = {"ms": times[key], **json.loads(scored.read_text())}
    for peer, (_, seconds) in peers.items():
        rows.setdefault(peer, {"ms": None})["seconds"] = seconds
    result: dict[str, Any] = {"models": rows}
    for kind, run in runs.items():
        own = rows[f"mpsearch {kind}"]
        rival = min((key for key in models if rows[key][kind] <= BUDGETS[kind]), key=times.__getitem__)
        passing = [trial for trial in run["trials"] if trial["within_budget"]]
        final = next((trial for trial in passing if trial["number"] == run["best"]["trial"]), run["best"])
        early = min(trial["seconds"] for trial in passing if trial["latency_ms"] <= 1.05 * final["latency_ms"])
        own |= {
            "seconds": run["wall_seconds"],
            "layers": run["best"]["layers"],
            "trials": len(run["trials"]),
            "peak_gb": run["peak_gb"],
        }
        result[kind] = {
            "within_budget": own[kind] <= BUDGETS[kind],
            "fastest_peer": rival,
            "speedup_over_peer": times[rival] / own["ms"],
            "speedup_over_fp32": times["FP32"] / own["ms"],
            "seconds_to_good_plan": early + run["wall_seconds"] - run["seconds"],  # with Python's start and exit
        }
    if "nncf-accuracy" in rows:
        nncf, free = rows["nncf-accuracy"]["seconds"], result["label_free"]
        free["good_plan_sooner_than_nncf"] = nncf / free["seconds_to_good_plan"]
        free["whole_run_sooner_than_nncf"] = nncf / runs["label_free"]["wall_seconds"]
    return result


def main(title: str = "peers", rivals: tuple[str, ...] = CPU_PEERS) -> None:
    results = {name: one_model(name, rivals) for name in referee.MODELS}
    means = {
        kind: {
            key: common.geometric_mean(r[kind][key] for r in results.values())
            for key in results["liteseg"][kind]
            if "_over_" in key or "sooner" in key
        }
        for kind in BUDGETS
    }
    common.publish(title, results | {"geometric_means": means})


def main_openvino() -> None:
    main("openvino", OPENVINO_PEERS)
