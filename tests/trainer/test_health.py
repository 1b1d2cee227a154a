"""A run that has got worse and stayed finite is no success, and keeps a checkpoint from before."""

from pathlib import Path

import pytest

from benchmarks.harness import SMALL, run
from guardtrain.cli import exits
from guardtrain.cli.replay import show_replay
from guardtrain.errors import InputError
from guardtrain.reports.run import Run
from guardtrain.trainer.checkpoint_files import list_checkpoints
from tests.support.cli import QUICK
from tests.support.wandb_file import WandbFile

JOB = (
    *QUICK,
    "recipe=native_llama",
    "trainer.strategy=single",
    "trainer.max_steps=45",
    "checkpoint.every_n_steps=10",
    "checkpoint.keep=1",
)
DAMAGE = "faults=[{target:weight,where:head.out,kind:scale,factor:50,step:25}]"


@pytest.mark.parametrize(
    ("overrides", "health", "code", "kept"),
    [
        ((), "healthy", 0, [45]),
        ((DAMAGE,), "recovered", 0, [45]),
        ((DAMAGE, "guards.regression.roll_back=false"), "degraded", 3, [20, 45]),
    ],
)
def test_health_the_exit_code_and_the_checkpoints(overrides, health, code, kept):
    done = run(*JOB, *overrides)
    assert (done.summary["health"], exits.for_summary(done.summary)) == (health, code)
    checkpoints = list_checkpoints(done.folder.checkpoints)
    assert list(checkpoints) == kept and done.summary["healthy_checkpoint"] == checkpoints[kept[0]].name
    story = dict(Run.load(done.folder.path).story())
    assert health in story and ("step 25" in story.get("first cause", "")) == (health != "healthy")


def test_a_run_that_keeps_exploding_is_judged_by_the_weights_that_it_ends_with():
    sgd = "optimizer._target_=torch.optim.SGD ~optimizer.betas ~optimizer.eps ++optimizer.momentum=0.9 optimizer.lr=1"
    unclipped = "trainer.gradient_clip_val=null", "schedule.warmup_fraction=0", "trainer.max_steps=1000"

    def until(step):
        return run(*JOB, *sgd.split(), *unclipped, f"trainer.stop_after_step={step}")

    # The run is chaotic, so the step of its first rollback differs between processors.
    back = next(event["step"] for event in until(100).events if event["action"] == "rollback")
    during, after = until(back - 2).summary, until(back).summary
    assert during["val_loss"] > 12 and during["health"] == "degraded"
    assert after["val_loss"] < 12 and (after["health"], after["ailments"]) == ("recovered", [])


def test_a_run_without_guards_is_not_called_healthy():
    assert run(*JOB, "guards=off", "trainer.max_steps=2").summary["health"] is None


class TestRunawayLogits:
    """TE at 100 times a good learning rate."""

    JOB = ("recipe=te_llama", *SMALL, "trainer.val_batches=1", "trainer.strategy=single", "optimizer.lr=0.3")
    JOB += ("checkpoint.every_n_steps=4", "checkpoint.keep=30")

    @pytest.fixture(scope="class")
    def sick(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("sick")
        return run(*self.JOB, "trainer.stop_after_step=109", f"output_dir={folder}", "wandb.mode=offline")

    def test_they_come_first_and_explain_the_divergence(self, sick):
        (verdict, _), cause, effect, advice, _ = sick.story()
        assert verdict == "suspect" and cause[1].startswith("Attention logits") and "QK norm" in advice[1]
        assert effect[1].endswith("which the runaway logits explain.")
        assert all("unaway logits" in e["message"] for e in sick.events if e["kind"] == "divergence")
        assert not any("documents" in event or len(event["message"]) > 260 for event in sick.events)

    def test_no_checkpoint_is_healthy_that_is_newer_than_the_last_calm_sample(self, sick):
        logits = sick.series["drift/attention_logit"]
        calm = logits.steps[logits.values < 100].max()
        assert sick.summary["healthy_checkpoint"] == f"step-{calm - calm % 4:08}"

    def test_wandb_gets_the_samples_an_alert_and_the_verdict(self, sick):
        file = WandbFile(sick.folder.path)
        for key in ("drift/attention_logit", "drift/update_size"):
            assert [row[key] for row in file.history if key in row] == list(sick.series[key].values)
        (alert,) = [each for each in file.of("alert") if each.title == "guardtrain: suspect"]
        assert "Attention logits" in alert.text and file.history[-1].get("guards/suspect", 1) == 1
        assert list(file.of("run")[-1].tags) == ["suspect"] and "QK norm" in file.of("run")[-1].notes

    @pytest.mark.parametrize("backend", ["te", "native"])
    def test_they_survive_a_resume_into_a_new_folder(self, sick, backend):
        start = f"checkpoint.resume_from={sick.folder.path}"
        resumed = run(*self.JOB, start, "trainer.stop_after_step=111", f"model.backend={backend}").summary
        assert resumed["first_divergence_step"] == sick.summary["first_divergence_step"]
        assert (resumed["health"], resumed["healthy_checkpoint"]) == ("suspect", None)
        assert len(resumed["ailments"]) == (2 if backend == "te" else 1)


@pytest.mark.parametrize(("dropout", "health"), [(0.1, "suspect"), (0, "healthy")])
def test_a_wrong_setting_is_open_until_a_resume_corrects_it(dropout, health, tmp_path):
    job = (*JOB, "model.backend=te", f"output_dir={tmp_path}")
    assert run(*job, "++model.te_kwargs.hidden_dropout=0.1", "trainer.stop_after_step=3").health == "suspect"
    assert (
        run(*job, f"++model.te_kwargs.hidden_dropout={dropout}", "trainer.stop_after_step=4").health == health
    )


def test_a_replay_credits_an_override_only_if_the_step_fails_without_it(capsys):
    lasting = "{target:activation,where:blocks.0,step:1,until:1,lasting:true}"
    done = run(*JOB, f"faults=[{lasting},{{target:activation,where:blocks.0,step:3}},{DAMAGE[8:]}")
    skipped, retried, rolled_back = (event for event in done.events if event["action"] != "log")
    assert ["replay" in each for each in (skipped, retried, rolled_back)] == [True, False, False]
    for event, words in (
        (skipped, "fails without them"),
        (retried, "says nothing"),
        (rolled_back, "many steps"),
    ):
        capsys.readouterr()
        show_replay(Path(event["bundle"]), ["faults=[]"], trust=False, as_json=False)
        said = capsys.readouterr().out
        assert words in said and ("passes with these overrides" in said) == (event is skipped)
    for override in ("guards=heal", "optimizer.lr=0.1", "data.batch_size=2"):
        with pytest.raises(InputError, match="resume the run with it"):
            show_replay(Path(skipped["bundle"]), [override], trust=False, as_json=False)
