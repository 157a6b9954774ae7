"""Does the budget hold on images that a run was never given? Each run gets two thirds of CamVid, in blocks of
neighbouring frames, and its winner is scored on the other third."""

import common
import numpy as np
import referee

# Model, whether masks are used, and a budget that rules out the all-INT8 plan or only just admits it.
CASES = [
    ("lraspp", False, 0.03),
    ("repvgg", False, 0.03),
    ("liteseg", False, 0.02),
    ("lraspp", True, 0.01),
    ("lraspp", True, 0.005),
]


def main() -> None:
    paths, rows = referee.files("images"), []
    for seed, (name, masks, budget) in enumerate(CASES * 2):
        hidden = np.isin(np.arange(len(paths)) // 4, np.random.default_rng(seed).choice(36, 12, replace=False))
        listing = common.WORK / "given.txt"
        listing.write_text("".join(f"{path}\n" for path, out in zip(paths, hidden, strict=True) if not out))
        experiment = common.camvid(name, masks=masks, max_miou_loss=budget, search={"seed": seed})
        experiment["data"]["images"] = str(listing)
        run = common.search("budget", experiment)
        unseen = [path for path, out in zip(paths, hidden, strict=True) if out]
        losses = referee.losses(run["folder"] / "best.onnx", unseen, referee.predict(referee.source(name), unseen))
        loss = losses["with_masks" if masks else "label_free"]
        rows.append(
            {
                "model": name,
                "masks": masks,
                "budget": budget,
                "seed": seed,
                "unseen_loss": loss,
                "share": loss / budget,
                "speedup": run["best"]["speedup"]["ratio"],
            }
        )
    common.publish(
        "budget",
        {
            "runs": rows,
            "held": sum(row["share"] <= 1 for row in rows),
            "worst_share": max(row["share"] for row in rows),
        },
    )
