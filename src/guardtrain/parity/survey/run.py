"""The survey of one block, from start to end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from guardtrain.parity.survey.bench import Bench
from guardtrain.parity.survey.biases import misfit, place_biases, sort_qk_norms
from guardtrain.parity.survey.form import Form
from guardtrain.parity.survey.layout import ATTENTION, MLP, Layout
from guardtrain.parity.survey.readings import read_form
from guardtrain.parity.survey.roles import find_roles


@dataclass(frozen=True)
class Survey:
    layout: Layout
    form: Form
    misfits: dict[str, Tensor]
    """For `attention` and `mlp`, what the form fails to account for."""


def survey(bench: Bench, training: bool) -> Survey:
    """Raises `Unrecognised` if the block is not one attention and one MLP."""
    with torch.autocast(bench.device.type, enabled=False):
        rig, wiring = find_roles(bench)
        form = read_form(rig, wiring, training)
        sort_qk_norms(rig, form)
        place_biases(rig, form)
        sort_qk_norms(rig, form)  # with shifts, the order of the gains may begin to matter
        misfits = {"attention": misfit(rig, form, ATTENTION), "mlp": misfit(rig, form, MLP)}
    return Survey(rig.layout, form, misfits)
