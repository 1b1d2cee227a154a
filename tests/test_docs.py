"""The examples and links in the README and the docs. Everything runs in this process, to keep CI short."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import guardtrain
from benchmarks import harness
from guardtrain.cli.commands import COMMANDS, run_command
from guardtrain.records.console import print_event, print_story
from guardtrain.trainer.config import parse
from tests.support.cli import guardtrain as run_program
from tests.support.cli import summary

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FROM_THE_README = ("make_model", "loader", "MyModule")
"""What a page's examples may use without defining it, if the page says so."""
NARROW = [override for override in harness.TINY if "n_layers" not in override]


def fenced(page):
    """Each code block, as its language and its text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)


def blocks(page, language):
    return [text for kind, text in fenced(page) if kind == language]


def examples(page, language):
    """Each block in `language`, with the output that the page shows in the block after it, if any."""
    found = fenced(page)
    for (kind, text), (next_kind, next_text) in zip(found, [*found[1:], ("", "")], strict=True):
        if kind == language:
            yield text, next_text if next_kind == "text" else ""


def commands_in(text):
    lines = re.findall(r"(?:^|-m )guardtrain (.+)", text.replace("\\\n", " "), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def commands():
    return commands_in("\n".join(block for page in PAGES for block in blocks(page, "sh")))


def printed_by(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return output.getvalue()


def assert_shown(shown, printed):
    """A page wraps lines, and writes [...] for what it leaves out."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("[...]"))
    assert re.search(".*".join(parts), " ".join(printed.split())), f"{shown}\nis not in\n{printed}"


def run_python_examples(page, names):
    for code, shown in examples(page, "python"):
        assert_shown(shown, printed_by(exec, code, names))
    return names


@pytest.fixture(scope="module")
def readme_names(folder):
    with contextlib.chdir(folder):
        return run_python_examples(README, {})


def test_the_readmes_python_examples_run(readme_names, folder):
    runs = [summary(folder / name) for name in ("lightning_logs/version_0", "runs/plain", "runs/hf")]
    assert [(run["status"], run["events"]) for run in runs] == [("finished", 1)] * 2 + [("finished", 0)]


@pytest.mark.parametrize(
    "page",
    # The block in models.md is trained in test_own_code_on_ranks.
    [page for page in PAGES[1:] if blocks(page, "python") and page.name != "models.md"],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, readme_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python_examples(
        page, {name: readme_names[name] for name in FROM_THE_README if f"`{name}`" in page.read_text()}
    )


def train_narrower(*overrides):
    run = harness.run(*overrides, *NARROW, "trainer.val_batches=1")
    for event in run.events:
        print_event(event)
    print_story(run.story())


def test_the_readmes_shell_examples_run(tmp_path, monkeypatch):
    (first, guarded), (make, _), (train, trained), (scan, scanned) = examples(README, "sh")
    targets = re.findall(r"^make (\w+)", make, re.M)
    planned = subprocess.check_output(["make", "--dry-run", *targets, "ARGS="], cwd=ROOT, text=True)
    (main_job,) = commands_in(make)
    assert commands_in(planned) == [main_job] and "-m pytest" in planned

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert_shown(guarded, run_program(*commands_in(first)[0]).stderr)
    assert "healthy " in printed_by(train_narrower, *main_job, "trainer.max_steps=2")
    assert_shown(trained, printed_by(train_narrower, *commands_in(train)[0], "name=native_llama"))
    assert_shown(scanned, printed_by(run_command, *commands_in(scan)))


def test_the_detector_in_the_docs_is_short_and_has_its_step_skipped():
    from tests.support.toy import Toy, fit

    (example,) = [
        block for block in blocks(ROOT / "docs/guards.md", "python") if "guardtrain.Detector" in block
    ]
    definition = example[example.index("class ") : example.index("\n\n\n", example.index("class "))]
    names = {"guardtrain": guardtrain}
    exec(definition, names)
    planted = guardtrain.Fault(
        target="activation_gradient", where="blocks.2", kind="scale", factor=0, step=4, until=4, lasting=True
    )
    (event,) = fit(Toy(), [planted, names["DeadGradient"]()]).events
    assert (event["step"], event["action"], event["where"]) == (4, "skip", "first.weight")
    assert len(definition.splitlines()) < 20


@pytest.mark.parametrize("name", COMMANDS)
def test_the_flags_of_a_command_exist(name, capsys):
    used = [arguments for arguments in commands() if arguments[0] == name]
    with pytest.raises(SystemExit, match="0"):
        run_command([name, "--help"])
    usage = capsys.readouterr().out + "--nproc-per-node"  # torchrun's, in a command for `run`
    assert used and all(word in usage for arguments in used for word in arguments if word.startswith("--"))


@pytest.mark.parametrize(
    "arguments", sorted({tuple(each) for each in commands() if each[0] not in COMMANDS}), ids=" ".join
)
def test_the_settings_of_a_training_command_are_valid(arguments, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the reader's own")
    overrides = [argument for argument in arguments if "=" in argument]
    if "-m" in arguments:  # the first job of the sweep
        overrides = [override.replace("range(20)", "0").partition(",")[0] for override in overrides]
    assert parse(harness.compose(*overrides))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    table = README.read_text().partition("## Docs")[2]
    assert set(re.findall(r"\(docs/(\w+\.md)\)", table)) == {page.name for page in PAGES[1:]}
