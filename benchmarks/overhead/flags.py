"""What each stability flag adds to a step, as a ratio to the same step with that flag off."""

from benchmarks.timing import RECIPES, Setup, machine, ratio

STEPS = 40
# The dtype flags do nothing in fp32, so they are measured in bf16.
FLAGS = {
    "fp32_residual=true": "bf16",
    "fp32_modulation=true": "bf16",
    "fp32_norm=true": "bf16",
    "fp32_modules=[blocks.0]": "bf16",
    "zero_infinity=true": "fp32",
    "grad_clamp=5": "fp32",
    "inf_check=warn": "fp32",
    "clip_norm=0.01": "fp32",
}


def main() -> None:
    print(machine())
    for name in RECIPES:
        for flag, precision in FLAGS.items():
            plain = [f"trainer.precision={precision}", "stability=none", "stability.clip_norm=null"]
            off, on = Setup(name, *plain), Setup(name, *plain, f"stability.{flag}")
            print(f"{name:8} {flag:24} {precision}  {ratio(on.step, off.step, off.batches(STEPS))}")


if __name__ == "__main__":
    main()
