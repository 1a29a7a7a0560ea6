"""Train a recipe, or resume a run."""

from argparse import ArgumentParser, Namespace

from steadytrain._util.process import outliving_the_console
from steadytrain.cli.options import add_config_options, add_force, config_options
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.errors import InputError

_INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
_EXAMPLES = """examples:
  steadytrain train recipe=asr_ctc data.train=train.jsonl trainer.max_minutes=30
  steadytrain train recipe=dit trainer.precision=fp16 stability.inf_check=warn
  steadytrain train recipe=dit optim.lr=1e-3,3e-3 --multirun
  steadytrain train hparams_search=dit        search with Optuna
  steadytrain train recipe=dit hydra/launcher=submitit_slurm hydra.launcher.nodes=2 --multirun
  steadytrain train recipe=dit --cfg job      show every key and its value
  steadytrain train run.dir=runs/mine         resume a run with its stored config
  torchrun --nproc-per-node 8 -m steadytrain train recipe=dit trainer.strategy=fsdp

common keys:
  run.dir  seed  data.train  data.valid  data.test  data.root  optim.lr
  trainer.max_steps  trainer.max_epochs  trainer.max_minutes
  trainer.precision  trainer.accumulate

stability flags, each as stability.FLAG=VALUE:
  fp32_residual  fp32_modulation  fp32_norm  zero_infinity  grad_clamp
  inf_check  fp32_modules  clip_norm  on_bad_step  max_bad_steps  heal
  spike_factor  max_rollbacks"""


def add_arguments(parser: ArgumentParser) -> None:
    groups = group_options(SHIPPED_CONF).items()
    listing = "\n".join(f"  {group}={'|'.join(options)}" for group, options in groups)
    parser.epilog = f"config groups:\n{listing}\n\n{_EXAMPLES}"
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="config overrides")
    add(
        "-m",
        "--multirun",
        action="store_true",
        help="run a sweep, with Hydra's launcher and sweeper",
    )
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
    add("-p", "--package", metavar="KEY", help="with --cfg, print only this section or key")
    add("--resolve", action="store_true", help="with --cfg, also resolve Hydra's interpolations")
    add("-i", "--info", nargs="?", const="all", choices=_INFO, help="print Hydra's information")
    add_config_options(parser)
    add_force(parser)


@outliving_the_console()
def run(args: Namespace) -> int:
    from steadytrain.launch.command import Command

    if (args.resolve or args.package) and not args.cfg:
        raise InputError("--resolve and --package go with --cfg. Add --cfg job.")
    if args.cfg and args.info:
        raise InputError("Give --cfg or --info, not both.")
    command = Command(args.overrides, config_options(args), args.multirun, args.force)
    if args.info:
        command.show_info(args.info)
    elif args.cfg:
        command.show_config(args.cfg, args.package, args.resolve)
    else:
        return command.run()
    return 0
