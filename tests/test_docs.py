"""The examples and links in the README and the docs."""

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
from guardtrain.trainer.config import parse
from tests.support.cli import COMMAND, summary

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
LOOPS = ROOT / "docs/loops.md"
FROM_LOOPS = ("make_model", "loader", "MyModule")
"""What a page's examples may use without defining it, if the page says so."""


def examples(page, language):
    """Each code block in `language`, with the output that the page shows straight after it, if any."""
    body = r"((?:(?!```).*\n)*)```\n"
    return re.findall(rf"^```{language}\n{body}(?:\n```text\n{body})?", page.read_text(), re.M)


def blocks(page, language):
    return [text for text, _ in examples(page, language)]


def commands_in(text):
    lines = re.findall(r"(?:^|-m )guardtrain (.+)", text.replace("\\\n", " "), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def commands():
    return commands_in("\n".join(block for page in PAGES for block in blocks(page, "sh")))


def printed_by(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return output.getvalue()


def words(text):
    """A page wraps lines."""
    return " ".join(text.split())


def run_python_examples(page, names):
    for code, shown in examples(page, "python"):
        printed = printed_by(exec, code, names)
        assert not shown or words(shown) == words(printed)
    return names


@pytest.fixture(scope="module")
def names_of_loops(folder):
    with contextlib.chdir(folder):
        return run_python_examples(LOOPS, {})


def test_each_loop_in_the_docs_skips_the_bad_batch(names_of_loops, folder):
    places = ("runs/attached", "lightning_logs/version_0", "runs/plain", "runs/hf")
    runs = [summary(folder / place) for place in places]
    assert [(run["status"], run["skips"]) for run in runs] == [("finished", 1)] * 3 + [("finished", 0)]


@pytest.mark.parametrize(
    "page",
    # The block in trainer.md is trained by the trainer's tests.
    [page for page in PAGES if blocks(page, "python") and page.name not in ("loops.md", "trainer.md")],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, names_of_loops, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python_examples(
        page, {name: names_of_loops[name] for name in FROM_LOOPS if f"`{name}`" in page.read_text()}
    )
    if page.name == "swapping.md":
        assert summary(tmp_path / "runs/probed")["first_divergence_step"] == 0


def test_make_runs_what_the_readme_says():
    (make,) = [block for block in blocks(README, "sh") if "make run" in block]
    targets = re.findall(r"^make (\w+)", make, re.M)
    planned = subprocess.check_output(["make", "--dry-run", *targets, "ARGS="], cwd=ROOT, text=True)
    assert commands_in(planned) == commands_in(make) and "-m pytest" in planned


@pytest.mark.parametrize(
    ("command", "shown"),
    [(*commands_in(text), shown) for text, shown in examples(README, "sh") if shown],
    ids=["run", "audit", "train", "scan"],
)
def test_the_readmes_commands_print_all_that_it_shows_and_no_more(command, shown, tmp_path):
    def comparable(text):
        """Losses and speeds vary with the machine."""
        return words(re.sub(r"\d\.\d{3}\b|[\d,]+ tokens/s|tokens/s +[\d,]+", "N", text))

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [*COMMAND, *command],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert comparable(done.stdout.replace(str(tmp_path), "/src/guardtrain")) == comparable(shown)
    assert done.returncode == (3 if command[0] == "audit" else 0)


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
    usage = capsys.readouterr().out + "--nproc-per-node"  # torchrun's, in a command for `run` or `audit`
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
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    table = README.read_text().partition("## Docs")[2]
    assert set(re.findall(r"\(docs/(\w+\.md)\)", table)) == {page.name for page in PAGES[1:]}
