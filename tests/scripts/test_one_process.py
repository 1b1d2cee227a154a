"""Loops as people write them, which stay as they are under the guards."""

import copy
import gc
import io
import math
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_

import guardtrain
from guardtrain.errors import InputError
from guardtrain.loops.script.attach import Attachment
from tests.exact.scripts import scaled
from tests.scripts.trial import (
    BAD_ACTIVATION,
    CLIP,
    STEPS,
    Layer,
    Tower,
    Trial,
    acted,
    batch,
    check_healthy,
    loss_on,
    lost_updates,
    same,
)
from tests.support.cli import events, summary
from tests.support.toy import read_lines


def test_a_step_that_the_scaler_leaves_out_counts_and_is_no_event(tmp_path):
    def overflowing(trial):
        scaled(trial, 2.0**22)
        assert not math.isfinite(trial.norms[0])

    check_healthy(overflowing, tmp_path, steps=STEPS)


def train(model, optimizer, steps, loss=loss_on):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()


def actions(folder):
    return [(event["step"], event["action"]) for event in acted(folder)]


@pytest.fixture
def parts():
    model = Tower()
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def test_each_half_of_a_gan_is_judged_by_its_own_gradients(tmp_path):
    def gan(trial):
        maker, critic = Tower(outputs=6), Tower(outputs=1)
        trial.watch(nn.ModuleList([maker, critic]), "1.layers.1")
        optimizers = [trial.adamw(each.parameters()) for each in (maker, critic)]
        for step in trial.steps(None, None):
            noise, real = batch(step)[0], batch(step, 1)[0] + 1
            optimizers[0].zero_grad()
            F.softplus(-critic(maker(noise))).mean().backward()  # which also leaves gradients in the critic
            optimizers[0].step()
            optimizers[1].zero_grad()
            (F.softplus(-critic(real)) + F.softplus(critic(maker(noise).detach()))).mean().backward()
            optimizers[1].step()

    assert same(Trial().run(gan), Trial(tmp_path / "healthy").run(gan)) and not acted(tmp_path / "healthy")
    assert all(weight.isfinite().all() for weight in Trial(tmp_path / "faulty", 0).run(gan).weights)
    assert actions(tmp_path / "faulty") == [(12, "skip"), (46, "rollback")]


def test_a_generators_graph_from_before_a_rollback_is_left_out(tmp_path):
    def gan(trial):
        maker, critic = Tower(outputs=6), Tower(outputs=1)
        trial.watch(critic)
        trial.pending -= {BAD_ACTIVATION}
        making, judging = (torch.optim.AdamW(each.parameters()) for each in (maker, critic))
        for step in trial.steps(None, None):
            fake = maker(batch(step)[0])
            for turn, (optimizer, sample) in enumerate([(judging, fake.detach()), (making, fake)]):
                optimizer.zero_grad()
                F.softplus(critic(sample) * (1 - 2 * turn)).mean().backward()
                if 2 * step + turn not in left_out:
                    optimizer.step()

    left_out = ()
    faulty, left_out = Trial(tmp_path, 0).run(gan), lost_updates(tmp_path)
    assert actions(tmp_path) == [(46, "rollback"), (47, "skip")] and same(faulty, Trial().run(gan))
    assert acted(tmp_path)[0]["where"].startswith("critic.layers.1")
    assert "train/loss" in read_lines(tmp_path / "metrics.jsonl")[0]


def test_bad_weights_are_rolled_back_although_the_script_drops_each_bad_step(parts, tmp_path):
    model, optimizer = parts
    with guardtrain.attach(*parts, tmp_path):
        for step in range(9):
            model.last.bias.data[0] += math.nan if step == 4 else 0
            if (loss := loss_on(model, step)).isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    assert actions(tmp_path) == [(4, "rollback")] and summary(tmp_path)["steps"] == 9


def test_a_run_that_ends_with_bad_weights_is_degraded(parts, tmp_path):
    with guardtrain.attach(*parts, tmp_path):
        train(*parts, range(3))
        parts[0].last.bias.data[0] = math.nan
    assert summary(tmp_path)["health"] == "degraded"


def test_value_learning_whose_loss_rises_with_its_targets_is_not_degraded(tmp_path):
    torch.manual_seed(0)
    values = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
    target, optimizer = copy.deepcopy(values), torch.optim.Adam(values.parameters(), 2e-3)

    def error(values, step):
        if step % 100 == 0:
            target.load_state_dict(values.state_dict())
        goes_on = torch.rand(64, 1) > 0.05
        return F.mse_loss(values(torch.randn(64, 2)), 1 + goes_on * target(torch.randn(64, 2)).detach())

    with guardtrain.attach(values, optimizer, tmp_path):
        train(values, optimizer, range(1500), error)
    losses = [row["train/loss"] for row in read_lines(tmp_path / "metrics.jsonl")]
    assert sorted(losses[-20:])[10] > 2 * losses[0] and summary(tmp_path)["health"] == "suspect"


def test_the_step_of_an_optimizer_that_is_not_ours_changes_nothing(parts, tmp_path):
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with guardtrain.attach(*parts, tmp_path):
        for step in range(3):
            loss_on(parts[0], step).backward()
            other.step()
            parts[1].step()
    assert summary(tmp_path)["steps"] == 3


def test_a_step_that_the_script_skips_itself_is_not_held_against_the_next(parts, tmp_path):
    model, optimizer = parts
    with guardtrain.attach(*parts, tmp_path):
        for step in range(8):
            optimizer.zero_grad()
            (loss_on(model, step) * (math.nan if step == 3 else 1)).backward()
            if clip_grad_norm_(model.parameters(), CLIP).isfinite():
                optimizer.step()
    assert not events(tmp_path) and summary(tmp_path)["steps"] == 7


def test_gradients_from_torch_func_are_judged(parts, tmp_path):
    model, optimizer = parts
    gradients_at = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, x).mean())
    with guardtrain.attach(*parts, tmp_path):
        for step in range(4):
            x = batch(step)[0] * (math.nan if step == 2 else 1)
            for name, gradient in gradients_at(dict(model.named_parameters()), x).items():
                model.get_parameter(name).grad = gradient.detach()
            clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
    assert actions(tmp_path) == [(2, "skip")]
    assert read_lines(tmp_path / "metrics.jsonl")[0]["grad_norm/total"] > 2 * CLIP


def test_lbfgs_is_unchanged(tmp_path):
    def searching(trial):
        model = trial.watch(Tower().eval())
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := loss_on(model, 0)).backward()
            return loss

        for _ in trial.steps(model, optimizer):
            optimizer.step(closure)

    assert same(Trial().run(searching), Trial(tmp_path).run(searching)) and summary(tmp_path)["steps"] == 25


def test_a_nan_that_the_update_makes_is_gone_when_step_returns(parts, tmp_path):
    model, optimizer = parts
    with guardtrain.attach(*parts, tmp_path) as attached:
        optimizer.register_step_post_hook(
            lambda *_: attached.step == 4 and model.last.bias.data.fill_(math.nan)
        )
        for step in range(6):
            train(*parts, [step])
            assert model.last.bias.isfinite().all()
    assert actions(tmp_path) == [(3, "rollback")]


def test_a_lasting_fault_halts_with_a_sound_checkpoint(parts, tmp_path):
    fault = guardtrain.Fault(target="activation", where="layers.2", step=3, lasting=True)
    with (
        pytest.raises(guardtrain.GuardHalt),
        guardtrain.attach(*parts, tmp_path, guards=[fault, *guardtrain.default_guards()]),
    ):
        train(*parts, range(60))
    (file,) = tmp_path.glob("checkpoints/*.pt")
    assert all(weight.isfinite().all() for weight in torch.load(file)["model"].values())
    assert summary(tmp_path)["status"] == "halted"


def test_an_optimizer_that_is_made_later_is_guarded(parts, tmp_path):
    def spoiled(model, step):
        return loss_on(model, step) * (math.nan if step == 5 else 1)

    with guardtrain.attach(*parts, tmp_path):
        train(*parts, range(3))
        train(parts[0], torch.optim.SGD(parts[0].parameters(), 1e-2), range(3, 8), spoiled)
    assert actions(tmp_path) == [(5, "skip")]


def test_models_in_turn_are_each_guarded_and_freed(tmp_path):
    with Attachment(str(tmp_path), None, [], 0):
        for _ in range(3):
            model = Tower()
            optimizer, weight = torch.optim.AdamW(model.parameters()), weakref.ref(model.last.weight)
            train(model, optimizer, range(4))
            del model, optimizer
            gc.collect()
            assert weight() is None
    assert summary(tmp_path)["steps"] == 12 and not events(tmp_path)


def test_nothing_of_ours_is_saved_with_the_model_or_stays_behind(parts, tmp_path):
    model, optimizer = parts
    torchs_own = nn.Module.__call__, torch.autograd.backward, torch.optim.AdamW.step
    with guardtrain.attach(*parts, tmp_path):
        train(*parts, range(2))
        loss = loss_on(model, 2)
        torch.save([copy.deepcopy(model), optimizer], file := io.BytesIO())
        torch.jit.script(model)
        loss.backward()
    assert b"guardtrain" not in file.getvalue()
    assert torchs_own == (nn.Module.__call__, torch.autograd.backward, torch.optim.AdamW.step)


def test_what_a_script_does_not_get_is_said_and_kept(parts, tmp_path, capsys):
    with guardtrain.attach(*parts, tmp_path):
        train(*parts, range(2))
    said = " ".join(capsys.readouterr().err.split())
    (notice,) = summary(tmp_path)["notices"]
    assert "not retried" in notice and notice in said and "Guarding Tower with AdamW" in said


def test_swapped_arguments_are_refused(parts):
    with pytest.raises(InputError, match="in that order"):
        guardtrain.attach(*reversed(parts))


def test_attach_imports_no_framework(tmp_path):
    code = """
import sys, torch, guardtrain
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
guardtrain.attach(model, optimizer)
model(torch.ones(2)).sum().backward()
optimizer.step()
print(*{"lightning", "transformers", "hydra", "wandb"} & sys.modules.keys(), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b""
    assert summary(tmp_path / "guardtrain_run")["status"] == "finished"


# The origin


class Growing(Layer):
    def branch(self, x):
        return super().branch(x) + 1e-9 * self.wide(x)[:, :12].exp()


def test_the_operation_and_the_precision_are_named_and_the_bundle_replays(tmp_path):
    def in_half(model, step):
        with torch.autocast("cpu", torch.float16):
            return model(batch(step)[0] * (16 if step == 3 else 1)).float().square().mean()

    model = Tower(Growing)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with guardtrain.attach(model, optimizer, tmp_path):
        train(model, optimizer, range(5), in_half)
    (event,) = events(tmp_path)
    assert (event["step"], event["action"], event["cause"]) == (3, "skip", "precision"), event
    assert "exp" in event["operation"] and "test_one_process.py" in event["source"]
    assert guardtrain.replay(tmp_path / event["bundle"], Tower(Growing))["source"] == event["source"]
    assert guardtrain.replay(tmp_path / event["bundle"], Tower(Growing), precision="32-true") is None


def test_a_fault_of_the_compilers_is_named(parts, tmp_path):
    is_wrong = []

    def backend(graph, inputs):
        return lambda *args: [each * (math.nan if is_wrong else 1) for each in graph(*args)]

    model = torch.compile(parts[0], backend=backend)
    with guardtrain.attach(model, parts[1], tmp_path):
        train(model, parts[1], range(3))
        is_wrong.append(True)
        train(model, parts[1], [3])
    assert [event["cause"] for event in events(tmp_path)] == ["implementation"]


def test_a_nan_in_the_scripts_own_loss_is_not_blamed_on_the_model(parts, tmp_path):
    with guardtrain.attach(*parts, tmp_path):
        train(*parts, range(5), lambda model, step: (loss_on(model, step) - 9 * (step == 3)).sqrt())
    (event,) = events(tmp_path)
    assert (event["action"], event["phase"], event["cause"]) == ("skip", "loss", "unknown"), event


# Remedies


def remedies(folder):
    return [remedy["name"] for remedy in summary(folder)["remedies"]]


def test_a_module_that_keeps_overflowing_is_moved_to_fp32(tmp_path):
    def in_half(model, step):
        with torch.autocast("cpu", torch.float16):
            return model(batch(step)[0] * (16 if step >= 3 else 1)).float().tanh().square().mean()

    model = Tower(Growing)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with guardtrain.attach(
        model, optimizer, tmp_path, guards=guardtrain.default_guards(guardtrain.Remedies())
    ):
        train(model, optimizer, [0, 1, 2] + [3] * 9, in_half)
    assert actions(tmp_path) == [(3, "skip"), (4, "remedy")] and remedies(tmp_path) == ["fp32:layers.*"]


def test_a_learning_rate_that_breaks_the_run_is_lowered(tmp_path):
    model = Tower()
    optimizer = torch.optim.SGD(model.parameters(), 1.5)
    with guardtrain.attach(
        model, optimizer, tmp_path, guards=guardtrain.default_guards(guardtrain.Remedies())
    ):
        train(model, optimizer, range(300))
    assert remedies(tmp_path) == ["rate:0.25"] and loss_on(model, 0) < 1.5


# Compiled code


class WithCompiledFunction(Layer):
    def branch(self, x):
        return self.narrow(self.mix(self.wide(x)))


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


def count_graphs(what, folder):
    """The size of each graph that is compiled in a run."""
    graphs = []

    def compiled(code):
        return torch.compile(code, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)

    torch.compiler.reset()
    model = Tower(WithCompiledFunction if what == "function" else Layer)
    for layer in model.layers:
        layer.mix = compiled(attend)
    if what == "blocks":
        model.layers = nn.Sequential(*map(compiled, model.layers))
    model = compiled(model) if what == "model" else model
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-2))
    loss = (compiled if what == "loss" else partial)(lambda x: model(x).square().mean())
    update = (compiled if what == "update" else partial)(lambda: optimizer.step())
    attachment = folder and Attachment(str(folder), guardtrain.default_guards(guardtrain.Remedies()), [], 0)
    if attachment:
        attachment.take([optimizer])
    for step in range(62):
        optimizer.zero_grad()
        loss(batch(step)[0]).backward()
        clip_grad_norm_(model.parameters(), CLIP)
        update()
    if attachment:
        attachment.close()
        assert [row["step"] for row in read_lines(folder / "metrics.jsonl")] == list(range(62))
        assert "watch_failures" not in summary(folder)
    return graphs


@pytest.mark.parametrize("what", ["model", "blocks", "loss", "function", "update"])
def test_compiled_code_keeps_its_graphs(what, tmp_path):
    assert count_graphs(what, tmp_path) == count_graphs(what, None) != []
