"""Mechanisms from public bug reports, each rebuilt in a small model that is not our Llama."""

import inspect
import math
import re

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import guardtrain
from guardtrain import Diagnosis, DivergenceProbe, DriftGuard, Fault, Recovery, default_guards
from guardtrain.errors import InputError
from guardtrain.numerics.norms import ABSURD
from guardtrain.records.destination import Destination
from tests.support.toy import Toy, assert_same, batches, fit, read_lines


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, visible):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT / 4).masked_fill(~visible[:, None], -math.inf)
        return self.out(scores.softmax(-1) @ v)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.ffn = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))

    def forward(self, x, visible):
        x = x + self.attention(x, visible)
        return x + self.ffn(x)


class Tagger(L.LightningModule):
    def __init__(self, optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-3)):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer = optimizer
        self.embed, self.layers, self.head = (
            nn.Embedding(20, 16),
            nn.ModuleList([Layer(), Layer()]),
            nn.Linear(16, 10),
        )

    def loss(self, batch):
        x = self.embed(batch["tokens"])
        for layer in self.layers:
            x = layer(x, batch["visible"])
        labelled = (
            batch["labels"] >= 0 if self.training and batch["visible"].any(1).logical_not().any() else ...
        )
        return F.cross_entropy(
            self.head(x[labelled]).flatten(0, -2).float(), batch["labels"][labelled].flatten()
        )

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=4)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def text(count=40):
    tokens = torch.randint(19, (count, 4, 6), generator=torch.Generator().manual_seed(0))
    return [
        {"tokens": t, "labels": t.roll(1, 1) % 10, "visible": torch.ones(4, 6, dtype=torch.bool)}
        for t in tokens
    ]


def only(outcome, *keys):
    (event,) = outcome.events
    return [event.get(key) for key in keys]


def line_of(function, fragment):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if fragment in line)}"


def test_every_label_of_a_batch_is_ignored():
    data = text()
    data[5]["labels"].fill_(-100)
    outcome = fit(Tagger(), default_guards(), data)
    assert only(outcome, "step", "action") == [5, "log"] and "all ignored" in outcome.events[0]["message"]
    assert_same(outcome, fit(Tagger(), [], data))


def test_every_label_of_a_validation_batch_is_ignored():
    val = text(4)
    val[3]["labels"].fill_(-100)
    outcome = fit(Tagger(), default_guards(), text(), val, val_check_interval=12)
    assert only(outcome, "action", "phase", "batch", "restored_step") == ["log", "validation", 3, None]


def test_a_fully_masked_attention_row_with_a_finite_loss(tmp_path):
    data = text()
    data[5]["visible"][2], data[5]["labels"][2] = False, -100
    outcome = fit(Tagger(), default_guards(), data, root=tmp_path)
    assert only(outcome, "action", "phase", "where", "operation", "samples") == [
        "skip",
        "forward",
        "layers.0.attention",
        "_softmax",
        [2],
    ]
    assert outcome.events[0]["source"] == line_of(Attention.forward, "softmax")
    assert math.isfinite(read_lines(tmp_path / "metrics.jsonl")[5]["train/loss"])


def test_an_ordinary_mask_is_not_blamed():
    data = text()
    for batch in data:
        batch["visible"][:, 4:] = False
    planted = Fault(target="activation", where="layers.1.ffn.2", step=3, until=3, lasting=True)
    assert only(fit(Tagger(), [planted, *default_guards()], data), "where") == ["layers.1.ffn.2"]


def test_a_feed_forward_output_passes_the_range_of_fp16():
    module, data = Tagger(), text()
    with torch.no_grad():
        module.embed.weight[19] *= 300
        module.layers[1].ffn[2].weight *= 1500
        for layer in module.layers:
            layer.attention.qkv.weight /= 300
        module.head.weight /= 1500
    data[5]["tokens"][1, 4] = 19
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0))
    outcome = fit(module, default_guards(), data, plugins=precision, max_steps=6)
    assert only(outcome, "step", "where", "cause", "samples") == [5, "layers.1.ffn.2", "precision", [1]]
    assert 4 in outcome.events[0]["tokens"]


def test_exp_overflows_before_a_clamp():
    class Clipped(Toy):
        def training_step(self, batch, batch_idx):
            ratio = torch.exp(self(batch[0]) - batch[1])
            return ratio.clamp(max=5).mean()

    data = batches()
    data[5][1][0] = -200
    outcome = fit(Clipped(), default_guards(), data)
    assert only(outcome, "action", "phase", "where", "operation", "cause") == [
        "skip",
        "backward",
        None,
        "ExpBackward0",
        "batch",
    ]
    assert outcome.events[0]["source"] == line_of(Clipped.training_step, "exp")


def test_adams_epsilon_rounds_to_zero_in_fp16():
    outcome = fit(Tagger(), default_guards(), text(), precision="16-true")
    assert outcome.events[0]["kind"] == "setup" and "zero in float16" in outcome.events[0]["message"]
    assert [outcome.events[1][key] for key in ("step", "phase", "where", "action")] == [
        0,
        "optimizer",
        "embed.weight",
        "rollback",
    ]
    assert outcome.halt is not None


def test_what_was_bad_before_clipping_is_blamed():
    planted = Fault(target="gradient", where="layers.0.ffn.0.weight", step=4, until=4, lasting=True)
    outcome = fit(Tagger(), [planted, *default_guards()], text(), gradient_clip_val=1.0)
    assert only(outcome, "phase", "where", "tensors") == ["backward", "layers.0.ffn.0.weight", 1]


def test_a_run_that_skips_every_step_halts():
    data = text(100)
    for batch in data[3:]:
        batch["visible"][2] = False
    outcome = fit(Tagger(), default_guards(), data, max_steps=100)
    assert "budget" in str(outcome.halt) and outcome.trainer.global_step < 40
    assert {(event["action"], event["cause"]) for event in outcome.events[:-1]} == {("skip", "batch")}
    # The rate limit, and the halt.
    assert len(list((outcome.trainer.callbacks[1].recorder.folder.incidents).iterdir())) == 6


def test_meta_device_init_misses_a_norm():
    with torch.device("meta"):
        module = Tagger()
        module.layers[1].ffn.append(nn.LayerNorm(16))
    torch.use_deterministic_algorithms(True)  # so that unwritten memory is always NaN, not just sometimes
    module.to_empty(device="cpu")
    torch.use_deterministic_algorithms(False)
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.reset_parameters()
    assert only(fit(module, default_guards(), text()), "step", "action", "phase", "where") == [
        0,
        "halt",
        "init",
        "layers.1.ffn.3.weight",
    ]


def test_a_nan_does_not_spoil_the_choice_of_checkpoint(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="val_loss", save_last=True)
    planted = Fault(target="optimizer_state", where="head", step=7, lasting=True)
    outcome = fit(
        Tagger(),
        [planted, saver, *default_guards()],
        text(4),
        text(2),
        enable_checkpointing=True,
        max_steps=40,
    )
    assert outcome.halt is not None and saver.best_model_score.isfinite()
    for path in (saver.best_model_path, saver.last_model_path):
        assert all(tensor.isfinite().all() for tensor in torch.load(path)["state_dict"].values())


class Rotary(nn.Module):
    def __init__(self, positions_in_input_dtype):
        super().__init__()
        self.lossy = positions_in_input_dtype
        self.attention, self.mlp = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.attention(x)[:, None].chunk(3, -1)
        positions = torch.arange(x.shape[1]).to(q.dtype if self.lossy else torch.float32).float()
        turn = torch.polar(torch.ones(1), positions[:, None] * 100 ** -(torch.arange(8) / 8))
        q, k = (
            torch.view_as_real(torch.view_as_complex(t.float().unflatten(-1, (8, 2))) * turn)
            .flatten(-2)
            .to(v.dtype)
            for t in (q, k)
        )
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return x + self.mlp(x)


class Wrapped(Toy):
    def __init__(self, *blocks, length=8):
        super().__init__()
        self.blocks, self.length = nn.Sequential(*blocks), length

    def training_step(self, batch, batch_idx):
        return self.blocks(torch.randn(2, self.length, 16)).float().square().mean()


def test_rope_positions_in_bf16():
    probe = DivergenceProbe("blocks.*", lambda live: Rotary(False))
    outcome = fit(
        Wrapped(Rotary(False), Rotary(True), length=1024), [probe], precision="bf16-mixed", max_steps=1
    )
    assert only(outcome, "kind", "where", "part") == ["divergence", "blocks.1", "attention"]


def test_interleaved_against_concatenated_qkv(te):
    def layer(interleaved):
        return te.TransformerLayer(
            16,
            32,
            2,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            fuse_qkv_params=True,
            qkv_weight_interleaved=interleaved,
            attn_input_format="bshd",
        )

    outcome = fit(
        Wrapped(layer(True), layer(True)),
        [DivergenceProbe("blocks.*", lambda live: layer(False))],
        max_steps=2,
    )
    assert only(outcome, "step", "kind", "where") == [0, "divergence", "blocks.0"]


def test_the_amax_history_follows_a_rollback(te):
    from transformer_engine.common.recipe import DelayedScaling

    class Scaled(Wrapped):
        def training_step(self, batch, batch_idx):
            with te.autocast(enabled=True, recipe=DelayedScaling(amax_history_len=16)):
                return super().training_step(batch, batch_idx)

    planted = Fault(target="weight", where="blocks.0.weight", kind="scale", factor=1e6, step=5)
    outcome = fit(
        Scaled(te.Linear(16, 16, bias=False)),
        [planted, *default_guards(Recovery(snapshot_every_n_steps=4))],
        max_steps=6,
    )
    history = outcome.module.blocks[0].fp8_meta["scaling_fwd"].amax_history
    assert outcome.actions == [(5, "rollback")] and history.max() < 10
    assert history[:, 1].count_nonzero() == 4  # one entry for each update that still stands


class Encoder(Tagger):
    """Torch's own transformer layers, with a learning rate that warms up too far."""

    def __init__(self):
        super().__init__(lambda parameters: torch.optim.AdamW(parameters, 0.5, weight_decay=0))
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), enable_nested_tensor=False)
        self.positions = nn.Parameter(torch.randn(6, 16))

    def training_step(self, batch, batch_idx):
        tokens = torch.randint(10, (32, 6))
        return F.cross_entropy(
            self.head(self.layers(self.embed(tokens) + self.positions)).mT, tokens.roll(1, 1)
        )

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * 1.015**self.global_step


def test_growing_attention_logits_are_a_warning_before_the_loss_shows_them(tmp_path):
    guards = [DriftGuard(every_n_steps=5), guardtrain.GradNormMonitor()]
    step, kind, where = only(
        fit(Encoder(), guards, text(300), max_steps=300, root=tmp_path), "step", "kind", "where"
    )
    losses = [row["train/loss"] for row in read_lines(tmp_path / "metrics.jsonl")]
    assert kind == "drift" and where.startswith("layers.")
    assert losses[step] < 0.2 * losses[0] and min(losses[-20:]) > 0.8 * losses[0]


@pytest.mark.parametrize(
    ("topic", "guard", "precision", "rate"),
    [
        ("updates", DriftGuard(every_n_steps=2), "bf16-true", 1e-5),
        ("range", DriftGuard(range_share=1e-5), "16-mixed", 1e-3),
        ("size", DriftGuard(max_elements=4 * 6 * 16), "32-true", 1e-3),
    ],
)
def test_other_drift_is_logged_once(topic, guard, precision, rate):
    options = (
        {"plugins": MixedPrecision(precision, "cpu")} if precision == "16-mixed" else {"precision": precision}
    )
    outcome = fit(Tagger(lambda parameters: torch.optim.AdamW(parameters, rate)), [guard], text(), **options)
    assert only(outcome, "kind", "topic", "action") == ["drift", topic, "log"]


def test_the_taps_name_the_block_and_tokens_of_a_transient_fault():
    planted = Fault(target="activation", where="layers.1.ffn", kind="-inf", row=2, step=3)
    outcome = fit(Tagger(), [planted, *default_guards()], text(), accumulate_grad_batches=2)
    assert only(outcome, "cause", "where", "micro_batch", "samples", "tokens") == [
        "transient",
        "layers.1",
        0,
        [2],
        [0],
    ]


def test_an_absurd_activation_is_traced_to_its_birth():
    planted = Fault(
        target="activation",
        where="layers.1.ffn.0",
        kind="scale",
        factor=1e3 * ABSURD,
        step=3,
        until=3,
        lasting=True,
    )
    assert only(fit(Tagger(), [planted, *default_guards()], text()), "kind", "phase", "where") == [
        "blowup",
        "forward",
        "layers.1.ffn.0",
    ]


def test_the_console_says_what_where_what_was_tried_and_what_to_do(capsys, tmp_path):
    data = text()
    data[5]["visible"][2], data[5]["labels"][2] = False, -100
    fit(Tagger(), default_guards(), data, root=tmp_path)
    assert re.fullmatch(
        r"step 5 +skipped +NaN in layers\.0\.attention \(forward; _softmax at test_incidents\.py:\d+; sample 2; .*\)\. "
        r"Fails again on this batch, passes on the last good batch\.\n"
        r" +Replay: guardtrain\.replay\('.*/incidents/5', module\)\n",
        capsys.readouterr().out,
    )


class TestBundles:
    @pytest.fixture
    def event(self, tmp_path):
        data = text()
        data[5]["visible"][2], data[5]["labels"][2] = False, -100
        return fit(Tagger(), default_guards(), data, root=tmp_path).events[0]

    def test_a_replay_gives_the_same_diagnosis_and_a_fix_passes(self, event):
        again = guardtrain.replay(event["bundle"], Tagger())
        keys = (
            "step",
            "kind",
            "phase",
            "where",
            "cause",
            "operation",
            "source",
            "samples",
            "ranks",
            "experiments",
        )
        assert [again[key] for key in keys] == [event[key] for key in keys]
        fixed = Tagger()
        for layer in fixed.layers:
            layer.register_forward_pre_hook(lambda module, args: (args[0], args[1] | (torch.arange(6) == 0)))
        assert guardtrain.replay(event["bundle"], fixed) is None

    @pytest.mark.parametrize("target", ["weight", "optimizer_state"])
    def test_bad_state_replays(self, target):
        (event,) = fit(
            Tagger(), [Fault(target=target, where="head", row=3, step=4), *default_guards()], text()
        ).events
        again = guardtrain.replay(event["bundle"], Tagger())
        assert (again["where"], again["rows"], again["cause"]) == ("head.weight", [3], "state")

    def test_a_spike_replays_against_the_history_that_it_met(self):
        data = batches()
        data[40][1] *= 10
        (event,) = fit(Toy(), default_guards(guardtrain.SpikeGuard(skip=True)), data, max_steps=41).events
        assert guardtrain.replay(event["bundle"], Toy())["message"] in event["message"]

    def test_only_json_and_safetensors_and_no_secrets(self, monkeypatch, tmp_path, request):
        monkeypatch.setenv("WANDB_API_KEY", "hunter2-secret")
        request.getfixturevalue("event")
        files = list((tmp_path / "incidents/5").iterdir())
        assert {file.suffix for file in files} == {".json", ".safetensors"}
        assert not any(b"hunter2" in file.read_bytes() for file in files)

    @pytest.mark.parametrize("name", ["incident.json", "rank-0.json", "rank-0.safetensors"])
    @pytest.mark.parametrize("harm", ["truncate", "delete"])
    def test_damage_gets_a_clear_error(self, event, tmp_path, name, harm):
        path = tmp_path / "incidents/5" / name
        path.write_bytes(path.read_bytes()[:-20]) if harm == "truncate" else path.unlink()
        with pytest.raises(InputError, match=r"damaged|not an incident bundle"):
            guardtrain.replay(event["bundle"], Tagger())

    def test_it_takes_the_users_own_guards(self, event):
        again = guardtrain.replay(event["bundle"], Tagger(), callbacks=default_guards())
        assert again == guardtrain.replay(event["bundle"], Tagger())

    def test_another_model_is_refused(self, event):
        with pytest.raises(InputError, match=r"no weight first\.weight"):
            guardtrain.replay(event["bundle"], Toy())

    def test_the_disk_budget_holds(self, tmp_path):
        planted = [Fault(target="batch", step=step) for step in range(1, 12, 2)]
        with pytest.warns(UserWarning, match="bundle_budget_gb is used up"):
            fit(
                Toy(),
                [
                    *planted,
                    *default_guards(guardtrain.Diagnosis(bundle_budget_gb=4e-4, max_investigations=9)),
                ],
                root=tmp_path,
            )
        assert 0 < sum(file.stat().st_size for file in tmp_path.glob("incidents/*/*")) <= 4e5


def test_a_ready_made_mask_is_blamed_where_it_is_used():
    class Entropy(nn.Module):
        def forward(self, x, mask):
            logits = x + mask
            return (logits.log_softmax(-1) * logits.softmax(-1)).mean()

    class Policy(Toy):
        def training_step(self, batch, batch_idx):
            return self.entropy(self.first(batch[0]), self.allowed)

    module = Policy()
    module.entropy, module.allowed = Entropy(), torch.tensor([0.0] * 15 + [-math.inf])
    outcome = fit(module, default_guards(), max_steps=1)
    assert only(outcome, "phase", "where", "operation") == ["forward", "entropy", "add"]


def test_the_tracer_passes_over_gradients_that_have_no_memory():
    module = Toy()
    module.first.register_forward_hook(lambda module, args, y: y + y.sgn())  # its gradient is a zero tensor
    assert fit(module, [Fault(target="batch", step=1), *default_guards()]).actions == [(1, "skip")]


def test_the_earlier_bundles_are_measured_once_and_all_count_against_the_budget(monkeypatch, tmp_path):
    measured, measure = [], Destination.bytes_in
    monkeypatch.setattr(Destination, "bytes_in", lambda *args: measured.append(None) or measure(*args))
    guards = default_guards(Diagnosis(bundle_budget_gb=7e-4))
    with pytest.warns(UserWarning, match="used up"):
        fit(Toy(), [Fault(target="batch", step=1, until=5, lasting=True), *guards], root=tmp_path)
    assert len(measured) == 1 and 1 < len(list(tmp_path.glob("incidents/*"))) < 5
