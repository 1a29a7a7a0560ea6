"""Write a trained model as safetensors or ONNX, or for another program."""

from argparse import ArgumentParser, Namespace

from steadytrain.cli.options import add_force, path_argument, writing_to
from steadytrain.errors import InputError, printable, suggest

_OWN_FORMATS = ("safetensors", "onnx")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  steadytrain export runs/mine --out shipped --format onnx"
    parser.add_argument(
        "run", type=path_argument, metavar="RUN", help="a run folder or a checkpoint"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as stability flags")
    parser.add_argument("--out", type=path_argument, required=True, metavar="DIR")
    parser.add_argument(
        "--format",
        default="safetensors",
        metavar="NAME",
        help="safetensors, onnx, or one of the recipe's own, such as transformers or diffusers",
    )
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    add_force(parser)


def run(args: Namespace) -> int:
    overrides = [*args.overrides, "trainer.device=cpu", f"trainer.precision={args.precision}"]
    write = _in_own_format if args.format in _OWN_FORMATS else _in_recipes_format
    write(args, overrides)
    return 0


def _in_own_format(args: Namespace, overrides: list[str]) -> None:
    from steadytrain.inference.export import export, signatures_of
    from steadytrain.inference.trained_model import load

    trained = load(args.run, *overrides)
    with writing_to(args.out):
        error = export(trained, args.out, args.format, args.force)
    signatures = signatures_of(trained)
    parts = [name for name in signatures if name and args.format == "onnx"]
    for part in parts or ["model"]:
        print(printable(f"Wrote {args.out / part}.{args.format} in {args.precision}."))
    if signatures:
        print(f"At each shape tried, it is within {error:.1e} of the fp32 model (relative L2).")


def _in_recipes_format(args: Namespace, overrides: list[str]) -> None:
    from steadytrain.inference.export import export_as
    from steadytrain.inference.stored_model import StoredModel

    stored = StoredModel(args.run)
    recipe = stored.recipe(overrides)
    if args.format not in recipe.export_formats:
        advice = suggest(args.format, [*_OWN_FORMATS, *recipe.export_formats])
        raise InputError(
            f"recipe={recipe.config.recipe.name} has no --format {args.format}. {advice}"
        )
    with writing_to(args.out):
        files = export_as(stored, recipe, args.out, args.format, args.force)
    for file in files:
        print(printable(f"Wrote {file}"))
