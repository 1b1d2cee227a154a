"""Names the documents behind an incident or a hard batch.

A sequence's position says which tokens of which store it holds, and the store's index says where those came from.
A sequence often spans several documents, so each token first gets a share of the blame, from the best evidence
that there is. The documents with the most blame are named, but only once the batch is shown to be what differs.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
from torch import Tensor

from guardtrain.core.findings import Experiment, Incident
from guardtrain.core.measurement import Measurement
from guardtrain.loops.callbacks import Guard
from guardtrain.numerics import shards
from guardtrain.numerics.norms import ABSURD, LISTED
from guardtrain.records.event import place_of
from guardtrain.trainer.data.batches import Mixture
from guardtrain.trainer.data.excerpts import excerpt
from guardtrain.trainer.data.places import Place, Places
from guardtrain.trainer.data.store import open_store, separator_of
from guardtrain.trainer.data.tokenizer import load_tokenizer
from guardtrain.trainer.job import Job
from guardtrain.trainer.loader import Loader

Evidence = Literal["position", "loss", "sample", "batch"]

_SENTENCES: dict[Evidence, str] = {  # from the strongest evidence to the weakest
    "position": "The bad values begin in {}.",
    "loss": "The loss stands out most in {}.",
    "sample": "The bad samples hold {}.",
    "batch": "No sample stands out. The batch holds {}.",
}
_LEAST_SHARE = 1 / 4
"""By its loss, a document is named if it has this share of the worst one's blame."""
_UNITS = {"parquet": "row", "arrow": "row", "bin": "row", "npy": "row"}
_WORK = "Finding an event's documents"


@dataclass(frozen=True)
class _Suspect:
    """The part of one document that is in one sequence."""

    evidence: Evidence
    blame: float
    source: int
    place: Place
    token: int
    """In the store: where the worst of it begins."""
    rank: int


class DocumentFinder(Guard):
    """Adds to each incident the documents that its batch came from.

    It costs a healthy step nothing: the module's `token_losses` are read only after an incident.
    """

    def __init__(self, job: Job, loader: Loader, token_losses: dict[int, Tensor]) -> None:
        self._job, self._loader, self._token_losses = job, loader, token_losses

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._first_step = self.run.step()
        self._load_tokenizer = cache(load_tokenizer)
        self._usual = math.inf
        """The loss of the step before."""
        self._of_spike: tuple[float, str, list[dict[str, Any]]] | None = None
        """What to tell of the last step's spike, if the loss comes back to below this level."""
        yield

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        """Damaged weights make a spike too. Only the next batch tells that from hard data, with no second pass."""
        if self._of_spike:
            (level, sentence, documents), self._of_spike = self._of_spike, None
            if (measurement.loss or 0) < level and not self.run.health.findings:
                self.run.recorder.release(f"The next loss was as usual. {sentence}", documents=documents)
            self.run.recorder.release()

    def accept(self, measurement: Measurement) -> None:
        self._usual = measurement.loss or 0

    def after_step(self, measurement: Measurement) -> None:
        self._token_losses.clear()

    def explain(self, incident: Incident) -> Incident:
        is_high_loss = (incident.finding.kind, incident.finding.phase) == ("spike", "forward")
        # Odd data makes a module's output stand out in its own samples, and a fault of the module in all.
        origin, every = incident.origin, min(LISTED, self._job.config.micro_batch_size)
        is_unexplained = incident.cause == "unknown" and not (origin and len(origin.samples) >= every)
        may_be_hard_batch = is_high_loss and incident.finding.scope == "log" and is_unexplained
        if incident.cause != "batch" and not may_be_hard_batch:
            return incident
        by_rank = self.run.gather(_WORK, lambda: _worst(list(self._suspects(incident))))
        suspects = _worst([each for part in by_rank.values() for each in part])
        if not suspects or len(by_rank) < shards.world_size():  # the other ranks' documents may be innocent
            return incident
        described = self.run.gather(
            _WORK, lambda: list(map(self._describe, suspects)) if not shards.rank() else None
        )
        if not described:
            return incident
        documents = described[0]
        places = place_of(documents[0]) + f", and {len(documents) - 1} more" * (len(documents) > 1)
        sentence = _SENTENCES[suspects[0].evidence].format(places)
        if not may_be_hard_batch:
            return incident.noting(sentence, documents=documents)
        self._of_spike = (self._usual + (incident.measurement.loss or 0)) / 2, sentence, documents
        return replace(incident, awaits_next_step=True)

    def _suspects(self, incident: Incident) -> Iterator[_Suspect]:
        config, mixture = self._job.config, self._loader.sequences
        assert isinstance(mixture, Mixture)
        accumulate = config.trainer.accumulate_grad_batches
        indices = {
            index: Places(source.store, len(open_store(source.store)))
            for index, source in enumerate(self._job.sources)
        }
        for micro_batch, losses_BT in self._token_losses.items():
            first = self._loader.position((incident.step - self._first_step) * accumulate + micro_batch)
            for sample, losses_T in enumerate(losses_BT.double().cpu().numpy()):
                if not (found := _blame(incident, micro_batch, sample, losses_T)):
                    continue
                evidence, blame = found
                source, position = mixture.locate(first + sample)
                start = mixture.sources[source].start(position)
                end = start + len(blame)
                for place in indices[source].between(start, end):
                    low, high = max(place.start, start), min(place.end, end)
                    total, offset = _worst_stretch(blame[low - start : high - start])
                    if total > 0:
                        yield _Suspect(evidence, total, source, place, low + offset, shards.rank())

    def _describe(self, suspect: _Suspect) -> dict[str, Any]:
        source, place = self._job.sources[suspect.source], suspect.place
        file, kind = source.files[place.file]
        document: dict[str, Any] = {"file": file, "line": None, "row": None}
        if place.number:
            document[_UNITS.get(kind, "line")] = place.number
        else:
            document["token"] = suspect.token - place.start + 1
        tokenizer, separator = self._load_tokenizer(source.tokenizer), separator_of(source.store)
        document["excerpt"] = excerpt(open_store(source.store), place, suspect.token, tokenizer, separator)
        return document | {"source": source.name, "rank": suspect.rank, "evidence": suspect.evidence}


def _blame(
    incident: Incident, micro_batch: int, sample: int, losses_T: np.ndarray
) -> tuple[Evidence, np.ndarray] | None:
    """The kind of evidence against one sequence and the blame of each of its tokens, or None if it has none.

    A sequence has one more token than it has losses.
    """
    blame = np.zeros(len(losses_T) + 1)
    if incident.finding.kind == "spike":
        blame[1:] = losses_T - (incident.measurement.loss or 0)  # a loss is that of predicting the next token
        return "loss", blame
    origin = incident.origins.get(shards.rank())
    origin = origin if origin and origin.micro_batch == micro_batch else None
    is_bad_T = ~(np.abs(losses_T) < ABSURD)
    # Bad values spread to later positions, so the first one counts. If all are bad, they have spread both ways.
    first = origin.first_tokens.get(sample) if origin else None
    if first is None and is_bad_T.any() and not is_bad_T.all():
        first = int(is_bad_T.argmax())
    if first is not None:
        blame[first] = 1
        return "position", blame
    if is_bad_T.all() or (origin and sample in origin.samples):
        return "sample", blame + 1
    if incident.experiments.get(Experiment.SAME_BATCH) is False and (origin or not incident.origins):
        return "batch", blame + 1
    return None


def _worst_stretch(blame: np.ndarray) -> tuple[float, int]:
    """The largest sum of neighbouring values, and where they begin.

    A sum over the whole document would let its easy text cancel out its hard text.
    """
    sums = np.concatenate([[0], np.cumsum(blame)])
    gains = sums - np.minimum.accumulate(sums)
    end = int(gains.argmax())
    return float(gains[end]), int(np.flatnonzero(gains[: end + 1] == 0)[-1])


def _worst(suspects: list[_Suspect]) -> list[_Suspect]:
    """The few documents with the most blame, each once. Only the strongest kind of evidence counts."""
    evidence = min((each.evidence for each in suspects), key=list(_SENTENCES).index, default=None)
    merged: dict[tuple[int, Place], _Suspect] = {}
    for each in sorted(suspects, key=lambda each: -each.blame):
        if each.evidence == evidence:
            known = merged.get(key := (each.source, each.place))
            merged[key] = replace(known, blame=known.blame + each.blame) if known else each
    ranked = sorted(merged.values(), key=lambda each: -each.blame)[:LISTED]
    return [each for each in ranked if evidence != "loss" or each.blame >= _LEAST_SHARE * ranked[0].blame]
