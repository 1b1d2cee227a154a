"""The entry point of `guardtrain` and `python -m guardtrain`: help, dispatch and exit codes."""

import sys

from guardtrain.cli import exits
from guardtrain.cli.commands import COMMANDS, run_command
from guardtrain.cli.recipes import find_recipes
from guardtrain.compat.versions import moved_name
from guardtrain.errors import InputError, choices

_HELP = """\
Keeps a training run alive through bad steps, and says why they happened. It guards your own script, or
trains a Llama with native or Transformer Engine blocks.

  guardtrain run python train.py               guard any script, under any launcher
  guardtrain audit python train.py             test its first steps, before the run
  guardtrain recipe=NAME [key=value ...]       train, or resume in the same output_dir
  guardtrain -m recipe=A,B seed=0,1,2          run a sweep and compare its runs
  guardtrain recipe=NAME --cfg job             print every setting
  guardtrain COMMAND --help

Recipes, with yours from ./recipes:
{recipes}

Commands:
{commands}

Often set: seed, output_dir, data.path, model.backend (native, te), ++model.te_kwargs.NAME,
trainer.max_steps, trainer.devices, checkpoint.every_n_steps, guards (heal, off), wandb.mode=online.

Exit codes: 0 finished, 1 crashed, 2 bad input, 3 halted by a guard, degraded, or findings of an audit."""


def main() -> None:
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except InputError as error:
        problem = str(error)
    except OSError as error:
        problem = str(InputError.from_os(error))
    except (AttributeError, ImportError) as error:
        if not (problem := moved_name(error) or ""):
            raise
    except KeyboardInterrupt:
        sys.exit(130)
    exits.report(problem)
    sys.exit(exits.BAD_INPUT)


def _dispatch(arguments: list[str]) -> int:
    if arguments and arguments[0] in COMMANDS:
        return run_command(arguments)
    if not arguments or {"-h", "--help"} & set(arguments):
        recipes = "\n".join(f"  {name:<26}{recipe.description}" for name, recipe in find_recipes().items())
        commands = "\n".join(f"  {name:<26}{command.__doc__}" for name, command in COMMANDS.items())
        print(_HELP.format(recipes=recipes, commands=commands))
        return exits.FINISHED
    first = arguments[0]
    if first == "--version":
        from importlib import metadata

        print(f"guardtrain {metadata.version('guardtrain')}")
        return exits.FINISHED
    if "=" not in first and not first.startswith(("-", "~")):
        if first in find_recipes():
            raise InputError(f"To train with that recipe, write recipe={first}.")
        raise InputError(f"{first} is neither a command nor a key=value override. {choices(first, COMMANDS)}")
    from guardtrain.signals import hold_requeue

    hold_requeue()
    from guardtrain.cli.hydra_app import run_hydra

    return run_hydra()
