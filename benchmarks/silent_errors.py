"""Which of TrainCheck's 18 silent errors do the guards and the audit find, in a script that knows nothing of them?

The list is that of github.com/OrderLab/TrainCheck-Evaluation-Workloads, and silent_errors_train.py rebuilds each error.
One is found if a message points at its mechanism or the direct effect, and its healthy twin gets no such message.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import free_port, print_table

SCRIPT = Path(__file__).resolve().with_name("silent_errors_train.py")


@dataclass(frozen=True)
class Error:
    fault: str
    pattern: str  # searched for in "topic (where): message"
    ranks: int = 1


REPLICAS = r"(replicas|ranks|copies).*(differ|no longer agree|disagree|drift)|not (averaged|synchroni[sz]ed)"
UNMOVED = r"(not|never) (moved?|changed?)|(stopped|no longer) (mov|chang)|changes? (nothing|no weight)"
UNMOVED += "|no weight has moved"
ERRORS = {
    "deepspeed-1801": Error(
        "Only one rank clips a replicated norm", rf"^(?=.*norm\.(weight|bias)).*({REPLICAS})", 2
    ),
    "deepspeed-5794": Error(
        "Ranks enter all_to_all with different shapes", r"all.to.all|capacity|different shapes", 2
    ),
    "lightning-thunder-725": Error("Autocast misses a layer", r"^(?=.*autocast).*(fp32|float32)"),
    "mmpretrain-702": Error("A stage is frozen after DDP wraps it", r"^(?=.*DDP).*(frozen|requires_grad)", 2),
    "pytorch-51800": Error(
        "Spectral norm is unset in the first validation", r"spectral|power iteration|eval.*(huge|large)"
    ),
    "pytorch-104336": Error("Moving the model drops DDP's hooks", REPLICAS, 2),
    "pytorch-115607": Error("The optimizer's step becomes empty", UNMOVED),
    "pytorch-forum-84911": Error(
        "The optimizer holds only frozen weights",
        rf"{UNMOVED}|nothing is trainable|optimizer.*(frozen|(no|none).* a gradient|no gradient)",
    ),
    "stackoverflow-60335387": Error("zero_grad is missing", r"zero_grad|(not|never) (zeroed|cleared|reset)"),
    "stackoverflow-67180955": Error(
        "Workers draw the same samples",
        r"(same|identical|repeated|duplicate) (batch|sample)|batch.* repeat|workers?\b.*seed",
    ),
    "transformers-17877": Error(
        "Weights are initialised repeatedly", r"initiali[sz]ed.*(twice|again|times|more than once)"
    ),
    "transformers-33844": Error(
        "Dropout stays on in eval mode", r"^(?=.*\beval).*(dropout|random|different (output|result))"
    ),
    "transformers-34204": Error(
        "A batch keeps only its first sample", r"(one|single|first|\b1) sample|batch (size )?of (1|one)\b"
    ),
    "x-jxmnop-ddp-out-of-sync": Error("The loss bypasses DDP's wrapper", REPLICAS, 2),
}
LEFT_OUT = {
    "baichuan2-86": "Faulty peer-to-peer copies between GPUs spoil inference.",
    "pytorch-84803": "Faulty peer-to-peer copies between GPUs lose data.",
    "pytorch-96600": "Another report of faulty peer-to-peer copies between GPUs.",
    "transformers-23723": "Whisper exceeds max_new_tokens, which concerns only generation.",
}


@dataclass(frozen=True)
class Outcome:
    messages: list[str]
    exit_code: int

    @property
    def has_crashed(self) -> bool:
        return self.exit_code not in (0, 3)

    def matches(self, error: Error) -> list[str]:
        return [message for message in self.messages if re.search(error.pattern, message, re.IGNORECASE)]

    def brief(self, error: Error) -> str:
        """The first sentence of the message that comes nearest."""
        parts = [message.split(". ")[0] for message in (self.matches(error) or self.messages)[:1]]
        parts += [f"{len(self.messages) - 1} more"] * (len(self.messages) > 1)
        parts += [f"exit code {self.exit_code}"] * self.has_crashed
        return "; ".join(parts) or "nothing"


def launch(options: Sequence[str], name: str, variant: str, folder: Path) -> int:
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    count = ERRORS[name].ranks
    ranks = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", *address] * (count > 1)
    return subprocess.run(
        [sys.executable, "-m", "guardtrain", *options, sys.executable, *ranks, SCRIPT, name, variant],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "WANDB_MODE": "offline"},
        capture_output=True,
    ).returncode


def text_of(record: dict[str, Any]) -> str:
    where = f" ({record['where']})" if record.get("where") else ""
    return f"{record.get('topic') or record['kind']}{where}: {record['message']}"


def guards(name: str, variant: str, folder: Path) -> Outcome:
    code = launch(["run", "--output-dir", "records"], name, variant, folder)
    messages = []
    for file in sorted(folder.rglob("events.jsonl")):  # ranks that never talk each have a run of their own
        messages += [text_of(json.loads(line)) for line in file.read_text().splitlines()]
    for file in sorted(folder.rglob("summary.json")):
        messages += [f"health: {ailment}" for ailment in json.loads(file.read_text()).get("ailments", [])]
    return Outcome(messages, code)


def audit(name: str, variant: str, folder: Path) -> Outcome:
    file = folder / "audit.json"
    code = launch(["audit", "--json", str(file)], name, variant, folder)
    findings = json.loads(file.read_text())["findings"] if file.exists() else []  # a crash may leave none
    return Outcome([text_of(finding) for finding in findings], code)


TOOLS: dict[str, Callable[[str, str, Path], Outcome]] = {"guards": guards, "audit": audit}


def outcomes(name: str, variant: str) -> dict[str, Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        return {tool: run(name, variant, Path(folder)) for tool, run in TOOLS.items()}


def main(names: Sequence[str]) -> None:
    finders: list[list[str]] = []
    in_peace: list[bool] = []

    def rows() -> Iterator[list[str]]:
        for name in names:
            if name in LEFT_OUT:
                yield [name, LEFT_OUT[name], *[""] * len(TOOLS), "left out", ""]
                continue
            error, broken, healthy = ERRORS[name], outcomes(name, "broken"), outcomes(name, "healthy")
            found = [
                tool for tool in TOOLS if broken[tool].matches(error) and not healthy[tool].matches(error)
            ]
            alarms = [
                f"{tool}: {o.brief(error)}" for tool, o in healthy.items() if o.messages or o.has_crashed
            ]
            finders.append(found)
            in_peace.append(not alarms)
            said = [outcome.brief(error) for outcome in broken.values()]
            yield [name, error.fault, *said, ", ".join(found) or "no", "; ".join(alarms) or "yes"]

    print_table(
        ["Error", "Fault", *(f"The {tool} said" for tool in TOOLS), "Named by", "Twin in peace"], rows()
    )
    by_tool = " and ".join(f"{sum(tool in found for found in finders)} by the {tool}" for tool in TOOLS)
    print(
        f"Found {sum(map(bool, finders))} of {len(finders)}: {by_tool}. Left out: {len(names) - len(finders)}."
    )
    print(f"Healthy twins left in peace: {sum(in_peace)} of {len(in_peace)}.")


if __name__ == "__main__":
    everything = [*ERRORS, *LEFT_OUT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(everything)}")
    chosen = parser.parse_args().names or everything
    if unknown := set(chosen) - set(everything):
        parser.error(f"unknown errors: {', '.join(sorted(unknown))}")
    main(chosen)
