"""What each of the DiT's methods gives in equal wall time, alone and together.

IMAGES has `train` and `test`, each with a folder for each class. Prints a Markdown table of
distances to the training images. A teacher's time is left out. What OUT holds is not run again.
"""

import argparse
import json
from pathlib import Path

from benchmarks.quality.image_judge import NETWORKS, Judge

NO_EDGES = "edges.weight=0"
PLAIN = f"model.width=128 model.depth=4 model.stem_channels=0 diffusion.objective=flow {NO_EDGES}"
CLEAN, STEM = "diffusion.objective=clean", "model.stem_channels=32"
ROPE, ROUTING, SYNC = "model.rope=true", "routing.share=0.5", "layer_sync.weight=0.02"
REPA = f"repa.teacher={NETWORKS['DINOv2']} repa.weight=0.05"
DEEPER = f"model.depth=4 {NO_EDGES}"
VARIANTS = {
    "A plain DiT": PLAIN,
    "Plain, with clean prediction": f"{PLAIN} {CLEAN}",
    "Plain, with the stem": f"{PLAIN} {STEM}",
    "Plain, with rotary positions": f"{PLAIN} {ROPE}",
    "Plain, with routing": f"{PLAIN} {ROUTING}",
    "Plain, with LayerSync": f"{PLAIN} {SYNC}",
    "Plain, with REPA": f"{PLAIN} {REPA}",
    "The defaults, without the edge loss": NO_EDGES,
    "The defaults": "",
    "Four blocks": DEEPER,
    "Four blocks, with rotary positions": f"{DEEPER} {ROPE}",
    "Four blocks, with routing": f"{DEEPER} {ROUTING}",
    "Four blocks, with LayerSync": f"{DEEPER} {SYNC}",
    "Four blocks, with REPA": f"{DEEPER} {REPA}",
    "Four blocks, with all of these": f"{DEEPER} {ROPE} {ROUTING} {SYNC} {REPA}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=32, help="the images' side")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    judge = Judge(args.images, args.size, args.out)

    print(f"| Model | Steps | {' | '.join(NETWORKS)} |\n{'|---' * (len(NETWORKS) + 2)}|")
    for name in args.only:
        run = f"{name.lower().replace(',', '').replace(' ', '-')}-{args.minutes:g}"
        judge.train(run, [f"trainer.max_minutes={args.minutes}", *VARIANTS[name].split()])
        steps = json.loads((args.out / run / "summary.json").read_text())["step"]
        distances = (f"{judge.score_run(run)(network, 'train'):.1f}" for network in NETWORKS)
        print(f"| {name} | {steps:,} | {' | '.join(distances)} |", flush=True)


if __name__ == "__main__":
    main()
