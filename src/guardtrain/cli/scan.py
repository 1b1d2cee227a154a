"""`guardtrain scan`: prints what the detectors say of a log, and writes it where the user asks."""

from pathlib import Path

from guardtrain.errors import InputError
from guardtrain.records.console import print_event, say
from guardtrain.reports.log import read_log
from guardtrain.reports.log_columns import Picks
from guardtrain.reports.pages import write_scan
from guardtrain.reports.scan import scan

_MOST_PRINTED = 100


def scan_log(path: Path, picks: Picks, json_path: Path | None, html_path: Path | None) -> None:
    log = read_log(path, picks)
    taken = {log.path.resolve(): "the log"}
    for flag, output in (("--json", json_path), ("--html", html_path)):
        if output is None:
            continue
        if output.exists() and not output.is_file():
            raise InputError(f"{flag} needs the name of a plain file, which {output} is not.")
        if output.resolve() in taken:
            raise InputError(f"{flag} {output} would overwrite {taken[output.resolve()]}. Name another file.")
        taken[output.resolve()] = f"the file of {flag}"

    result = scan(log)
    facts = result.facts()
    # The files come first, so that they are there even if the output is piped into `head`.
    if json_path:
        result.write_json(json_path)
        facts["events"] = str(json_path)
    if html_path:
        facts["report"] = str(write_scan(result, html_path))

    for event in result.gravest(_MOST_PRINTED):
        print_event(event)
    if len(result.events) > _MOST_PRINTED:
        say(f"These are {_MOST_PRINTED} of {len(result.events):,} events. --json FILE writes them all.")
    is_clean = result.is_judged and not result.events
    say("\n" * bool(result.events) + result.verdict(), "green" if is_clean else "bold yellow")
    for name, value in facts.items():
        say(f"  {name:<17}{value}")
    for note in result.notes():
        say(note, "yellow")
