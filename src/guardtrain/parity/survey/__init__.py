"""Finds out by experiment which weight of a transformer block is which, and what its settings are.

Names and attributes cannot tell that: every implementation has its own, fuses its matrices in its own order,
and may not do what its attributes say. So the block is a black box. It is run on weights and inputs that
close some of its paths, and its outputs and gradients are read. A TE layer and a user's block are surveyed
alike.

A survey has two results. The `Layout` says where each kind of weight is kept, so two layouts give a mapping
of weights. The `BlockConfig` holds the settings, so two configs give the differences.

    black_box.py         runs the block on chosen weights and tokens
    layout.py            the `Layout`, and setting weights by their role
    config.py            the `BlockConfig`, and a plain block that computes what a config describes
    roles.py             step 1: finds the matrices and the norms' gains
    readings.py          step 2: measures the settings
    biases.py            step 3: finds the biases, and what the config leaves unexplained
    differences.py       compares two surveys, and gives the TE argument that ends each difference
    rope_differences.py  the same for RoPE
    trial.py             tries those arguments on a layer of its own
    contrast.py          puts each difference into words
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from guardtrain.parity.survey.biases import place_biases, residual, sort_qk_norms
from guardtrain.parity.survey.black_box import BlackBox
from guardtrain.parity.survey.config import BlockConfig
from guardtrain.parity.survey.layout import BRANCHES, Layout
from guardtrain.parity.survey.readings import read_config
from guardtrain.parity.survey.roles import find_roles


@dataclass(frozen=True)
class Survey:
    layout: Layout
    config: BlockConfig
    residuals: dict[str, Tensor]
    """For `attention` and `mlp`, the part of the block's output that its config does not account for."""


def survey(box: BlackBox, training: bool) -> Survey:
    """Survey one block. Raises `Unrecognised` if it is not made of one attention and one MLP."""
    with torch.autocast(box.device.type, enabled=False):
        block, wiring = find_roles(box)
        config = read_config(block, wiring, training)
        sort_qk_norms(block, config)
        place_biases(block, config)
        sort_qk_norms(block, config)  # with shifts, the order of the gains may begin to matter
        residuals = {name: residual(block, config, slots) for name, slots in BRANCHES.items()}
    return Survey(block.layout, config, residuals)
