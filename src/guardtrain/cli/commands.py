"""The subcommands. Each imports what it needs when it runs, to keep `--help` fast."""

import argparse
from collections.abc import Callable
from pathlib import Path

from guardtrain.cli import exits
from guardtrain.cli.startup import load_training_libraries
from guardtrain.errors import InputError, refuse_url

Parser = argparse.ArgumentParser


def _add_trust(parser: Parser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="let the stored config run its code and read your environment"
    )


def run(parser: Parser, arguments: list[str]) -> int:
    """guard your own training command, unedited"""
    from guardtrain.cli.run import run_guarded
    from guardtrain.records.launch import DEFAULT_OUTPUT_DIR

    parser.add_argument(
        "--output-dir", type=Path, default=Path(DEFAULT_OUTPUT_DIR), metavar="DIR", help="the run folder"
    )
    parser.add_argument("--heal", action="store_true", help="let the guards change the run to cure it")
    options = _with_command(parser, arguments)
    return run_guarded(options.command, options.output_dir, options.heal)


def audit(parser: Parser, arguments: list[str]) -> int:
    """test the first steps of your training command, and stop it"""
    from guardtrain.cli.audit import run_audit

    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report")
    parser.add_argument("--ignore", action="append", default=[], metavar="TOPIC", help="leave a topic out")
    parser.add_argument(
        "--memory-budget-gb", type=float, metavar="GB", help="by default three times a step's memory"
    )
    options = _with_command(parser, arguments)
    if options.memory_budget_gb is not None and not options.memory_budget_gb > 0:
        raise InputError(f"--memory-budget-gb is {options.memory_budget_gb}. Give a positive number.")
    return run_audit(options.command, options.json, options.ignore, options.memory_budget_gb)


def _with_command(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="such as: torchrun --nproc-per-node 8 train.py"
    )
    options = parser.parse_args(arguments)
    options.command = options.command[options.command[:1] == ["--"] :]
    for argument in arguments[: len(arguments) - len(options.command)]:
        refuse_url(argument, "An option")
    return options


def report(parser: Parser, arguments: list[str]) -> int:
    """rebuild report.html for a finished, live or killed run"""
    parser.add_argument("run", type=Path)
    options = parser.parse_args(arguments)
    from guardtrain.records.console import print_story, say
    from guardtrain.reports.comparison import runs_under
    from guardtrain.reports.pages import write_report
    from guardtrain.reports.run import Run

    loaded = Run.load(options.run)
    print_story(loaded.story())
    say(f"Report: {write_report(loaded)}")
    if later := runs_under(options.run)[1:]:
        say(f"The folder also holds later runs: {', '.join(map(str, later))}")
    return exits.FINISHED


def compare(parser: Parser, arguments: list[str]) -> int:
    """compare run folders, or the runs in sweep folders"""
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument(
        "--html", type=Path, help="by default comparison.html, in the folder if only one is given"
    )
    parser.add_argument("--json", type=Path)
    parser.add_argument("--csv", type=Path)
    options = parser.parse_args(arguments)
    from guardtrain.cli.views import show_comparison
    from guardtrain.reports.pages import free_page

    home = options.runs[0] if len(options.runs) == 1 else Path()
    comparison = show_comparison(options.runs, options.html or free_page(home / "comparison.html"))
    if options.json:
        comparison.write_json(options.json)
    if options.csv:
        comparison.write_csv(options.csv)
    return exits.FINISHED


def scan(parser: Parser, arguments: list[str]) -> int:
    """find the spikes, regressions and NaNs in any run's log"""
    parser.add_argument(
        "log",
        type=Path,
        help="console output, CSV, JSON or TensorBoard's events, a folder that holds one, or - for standard input",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the list of events")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report")
    columns = parser.add_argument_group("columns", "Each is found by its name, unless you pick it.")
    columns.add_argument("--loss", metavar="NAME", help="the training loss")
    columns.add_argument("--step", metavar="NAME", help="the step, or none to count rows")
    columns.add_argument("--grad-norm", metavar="NAME", help="the gradient norm, or none")
    columns.add_argument("--val-loss", metavar="NAME", help="the validation loss, or none")
    options = parser.parse_args(arguments)
    from guardtrain.cli.scan import scan_log
    from guardtrain.reports.log_columns import Picks

    picks = Picks(options.loss, options.step, options.grad_norm, options.val_loss)
    scan_log(options.log, picks, options.json, options.html)
    return exits.FINISHED


def dashboard(parser: Parser, arguments: list[str]) -> int:
    """create a saved W&B workspace for guard events"""
    parser.add_argument("--entity", help="your W&B user or team")
    parser.add_argument("--project", default="guardtrain")
    parser.add_argument("--dry-run", action="store_true", help="print the workspace; needs no account")
    options = parser.parse_args(arguments)
    from guardtrain.reports import workspace

    if options.dry_run:
        print(workspace.as_json(options.entity or "ENTITY", options.project))
    elif options.entity:
        print(workspace.save(options.entity, options.project))
    else:
        raise InputError("Name your W&B user or team with --entity, or see the workspace with --dry-run.")
    return exits.FINISHED


def replay(parser: Parser, arguments: list[str]) -> int:
    """reproduce an incident from its bundle, or test a fix"""
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "overrides", nargs="*", help="such as model.backend=native trainer.precision=fp32 compile.head=false"
    )
    _add_trust(parser)
    parser.add_argument("--json", action="store_true", help="print the new diagnosis as JSON")
    options = parser.parse_intermixed_args(arguments)
    load_training_libraries()
    from guardtrain.cli.replay import show_replay

    return show_replay(options.bundle, options.overrides, options.trust, options.json)


def bisect(parser: Parser, arguments: list[str]) -> int:
    """rerun from a checkpoint to pin the first step that diverged"""
    parser.add_argument("run", type=Path)
    _add_trust(parser)
    options = parser.parse_args(arguments)
    from guardtrain.cli.bisect import bisect_run

    return bisect_run(options.run, options.trust)


def doctor(parser: Parser, arguments: list[str]) -> int:
    """print versions, and check a device's arithmetic against float64"""
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps; by default the GPU if there is one")
    options = parser.parse_args(arguments)
    load_training_libraries()
    from guardtrain.cli.doctor import examine

    return examine(options.device)


def export(parser: Parser, arguments: list[str]) -> int:
    """write a run's weights as a folder that transformers loads"""
    parser.add_argument("run", type=Path, help="a run folder, or one of its checkpoints")
    parser.add_argument("destination", type=Path, nargs="?", help="by default RUN/export")
    _add_trust(parser)
    options = parser.parse_intermixed_args(arguments)
    load_training_libraries()
    from guardtrain.records.console import say
    from guardtrain.trainer.export import export as write

    destination = options.destination or options.run / "export"
    say(f"Exported {write(options.run, destination, options.trust)} to {destination}")
    return exits.FINISHED


COMMANDS: dict[str, Callable[[Parser, list[str]], int]] = {
    command.__name__: command
    for command in (run, audit, report, compare, scan, dashboard, replay, bisect, doctor, export)
}


def run_command(arguments: list[str]) -> int:
    command = COMMANDS[arguments[0]]
    own = [] if command in (run, audit) else arguments[1:]  # theirs are another program's
    for argument in own:
        if argument.startswith("--") or "=" not in argument:  # an override's value may be a URL
            refuse_url(argument, "An argument")
    try:
        return command(Parser(prog=f"guardtrain {arguments[0]}", description=command.__doc__), arguments[1:])
    except OSError as error:
        raise InputError.from_os(error) from None
    except (MemoryError, RecursionError):
        raise InputError(f"A file is too large or too deeply nested for {arguments[0]} to read.") from None
