"""The size of an error in units of rounding noise."""

import math

import torch
from torch import Tensor

_ENOUGH = 16
"""Fewer elements than this say too little about the noise of a row or a column."""
_ALLOWANCES = {False: (2.0, 8.0), True: (5.0, 16.0)}
"""The worst line and the worst element of a healthy tensor are several times their mean, so they are
marked down by these factors. Activations get more: a token with sharp attention is noisy by itself,
where a weight gradient averages over all tokens."""


def noise_ratio(subject: Tensor, reference: Tensor, noise: Tensor, eps: float, is_activation: bool) -> float:
    """How far `subject` is from `reference`, where about 1 is the level of `noise`.

    The noise of an element is modelled from its row and its column. A few huge channels or tokens
    therefore excuse errors only in themselves. The result is the worst of the whole tensor, any row,
    any column and any element, so that no average hides a local error.
    """
    if subject.shape != reference.shape:
        return math.inf
    if reference.numel() == 0:
        return 0.0
    dtype = torch.promote_types(reference.dtype, torch.float32)
    width = reference.shape[-1] if reference.ndim else 1
    subject, reference, noise = (
        t.to(reference.device, dtype).reshape(-1, width) for t in (subject, reference, noise)
    )
    if not (subject + noise).sum().isfinite():
        known = reference.isfinite() & noise.isfinite()
        if not subject[known].isfinite().all():
            return math.inf
        subject, reference, noise = (t.where(known, 0) for t in (subject, reference, noise))
    scale = max(reference.abs().max().item(), noise.abs().max().item())
    if scale == 0:
        return math.inf if subject.any() else 0.0

    one_rounding = (reference * (eps / 4 / scale)).square_()
    variance = (noise / scale).square_().add_(one_rounding)
    rows, columns = variance.shape
    model = variance.mean().expand(1, 1)
    for dim, count in ((1, columns), (0, rows)):
        if count >= _ENOUGH:
            line = variance.mean(dim, keepdim=True)
            model = model * ((line + 0.25 * line.median()) / line.mean() + 1e-6)
    excess = ((subject - reference) / scale).square_().div_(one_rounding.add_(model))
    per_line, per_element = _ALLOWANCES[is_activation]
    worst = [excess.mean(), excess.max() / per_element**2]
    worst += [excess.mean(d).max() / per_line**2 for d, n in ((1, columns), (0, rows)) if n >= _ENOUGH]
    return torch.stack(worst).max().sqrt().item()
