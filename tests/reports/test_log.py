"""Reading logs as the tools in the field write them."""

import gzip
import json
import math
import random

import pytest

from guardtrain.errors import InputError
from guardtrain.records.folder import RunFolder
from guardtrain.reports.log import read_log
from guardtrain.reports.log_columns import Picks
from tests.support.logs import points

HF_ROWS = [
    {"epoch": 0.5, "grad_norm": 0.7, "learning_rate": 1e-3, "loss": 3.0, "step": 5},
    {"epoch": 1.0, "grad_norm": 0.6, "learning_rate": 1e-3, "loss": 2.0, "step": 10},
    {"epoch": 1.0, "eval_loss": 2.2, "eval_runtime": 1.0, "step": 10},
    {"epoch": 1.0, "step": 10, "train_loss": 2.5, "train_runtime": 9.0},
]


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="log", **picks):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_log(tmp_path / name, Picks(**picks))

    return read_text


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_what_lightnings_csv_logger_writes(tmp_path):
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger(tmp_path)
    logger.log_metrics({"epoch": 0, "train_loss_step": 3.0, "grad_2.0_norm_total": 0.5}, 49)
    logger.log_metrics({"epoch": 0, "train_loss_step": math.nan, "grad_2.0_norm/0.weight": 0.1}, 99)
    logger.log_metrics({"val_loss_step": 7.0}, 0)
    logger.log_metrics({"epoch": 0, "val_loss_epoch": 2.2}, 99)
    logger.log_metrics({"epoch": 0, "train_loss_epoch": 2.5}, 99)
    logger.save()
    assert points(read_log(tmp_path)) == {
        "train_loss_step": {49: 3.0, 99: "nan"},
        "grad_2.0_norm_total": {49: 0.5},
        "val_loss_epoch": {99: 2.2},
    }


def test_a_chart_from_wandb_with_one_run_and_with_two(read):
    def chart(*runs):
        ends = ("", "__MIN", "__MAX")
        names = [f"{run} - {key}{end}" for run in runs for key in ("_step", "train/loss") for end in ends]
        rows = [["trainer/global_step", *names], [50] + [1, 1, 1, 3.0, 2.9, 3.1] * len(runs)]
        rows.append([100, 2, 2, 2, 2.0, 1.9, 2.1] + [""] * 6 * (len(runs) - 1))
        return "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)

    assert points(read(chart("eval-fix - 2"))) == {"eval-fix - 2 - train/loss": {50: 3.0, 100: 2.0}}
    both = read(chart("a", "b"))
    assert (
        points(both) == {"a - train/loss": {50: 3.0, 100: 2.0}, "b - train/loss": {50: 3.0}}
        and not both.notes
    )
    assert points(read(chart("a", "b"), loss="b - train/loss")) == {"b - train/loss": {50: 3.0}}


def test_the_history_from_wandb_is_read_at_the_trainers_step(read):
    header = ",_step,trainer/global_step,train/loss,train/aux_loss,loss_scale,train/grad_norm,note\n"
    log = read(header + '0,0,49,3,9,8,0.5,"a,\nb"\n1,1,49,,,,,\n2,2,99,2,9,8,0.4,' + "x" * 200_000)
    assert points(log) == {
        "train/loss": {49: 3.0, 99: 2.0},
        "train/aux_loss": {49: 9.0, 99: 9.0},
        "train/grad_norm": {49: 0.5, 99: 0.4},
    }
    assert log.notes == []


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"global_step": 10, "log_history": HF_ROWS}, indent=2),
        json.dumps({"global_step": 10, "log_history": HF_ROWS}),
        json.dumps(HF_ROWS),
        lines(*HF_ROWS),
    ],
    ids=["state", "on one line", "list", "lines"],
)
def test_the_history_of_hugging_faces_trainer_without_its_closing_mean(read, text):
    expected = {"loss": {5: 3.0, 10: 2.0}, "grad_norm": {5: 0.7, 10: 0.6}, "eval_loss": {10: 2.2}}
    assert points(read(text)) == expected


def test_null_is_nan_in_our_run_folder_and_empty_elsewhere(read, tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics.append({"step": 0, "train/loss": 3.0, "grad_norm/total": 1.0, "grad_norm/0": 0.5})
    folder.metrics.append({"step": 1, "train/loss": math.nan, "grad_norm/total": 2.0, "grad_norm/0": 0.5})
    for step in (1, 2):
        folder.metrics.append({"step": step, "phase": "validation", "loss": 2.2})
    assert points(read_log(tmp_path)) == {
        "train/loss": {0: 3.0, 1: "nan"},
        "grad_norm/total": {0: 1.0, 1: 2.0},
        "loss": {1: 2.2, 2: 2.2},
    }
    log = read(lines(*({"step": step, "loss": 3.0 if step < 2 else None} for step in range(9))))
    assert points(log) == {"loss": {0: 3.0, 1: 3.0}}
    assert "empty after step 1, though the log goes on to step 8" in log.notes[0]


def test_nested_keys_and_numbers_in_strings(read):
    cells = [3, "2.5", "NaN", math.inf, "-Infinity", ""]
    log = read(lines(*({"iter": i, "metrics": {"train": {"loss": cell}}} for i, cell in enumerate(cells))))
    assert points(log) == {"metrics.train.loss": {0: 3.0, 1: 2.5, 2: "nan", 3: "inf", 4: "-inf"}}


def test_rows_that_say_that_they_are_validation_do_not_replace_training_rows(read):
    log = read("step,split,loss\n1,train,3\n2,train,2\n2,val,9\n")
    assert points(log) == {"loss": {1: 3.0, 2: 2.0}, "loss (validation)": {2: 9.0}}


def test_nan_in_every_gap_is_not_taken_for_a_failure(read):
    log = read("step,loss,val_loss\n1,3,NaN\n1,NaN,4\n2,NaN,NaN\n3,2,NaN\n3,NaN,3\n")
    assert points(log) == {"loss": {1: 3.0, 2: "nan", 3: 2.0}, "val_loss": {1: 4.0, 3: 3.0}}
    log = read("step,loss,val_loss\n1,3,4\n2,2,NaN\n3,2,3\n")
    assert points(log)["val_loss"] == {1: 4.0, 2: "nan", 3: 3.0}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffstep,loss\r\n5,3\r\n10,2\r\n",
        "\n\nStep; Loss\n5.0; 3\n\n;\n1e1; 2",
        "loss\tstep\n2\t10\nN/A\t7\n3\t5\n",
        "sep=;\nstep;loss\n5;3,0\n10;2,0\n",
        'step,loss\n5,"3,0"\n10,"2,00"\n',
        'Training loss,\n"Run 7, at step 10",\n,\nstep,loss\n5,3\n10,2\n',
        "# loss, by step\nstep,loss\n5,3\n# resumed, at last\n#\n10,2\n",
        "# step,loss\n5.0e+00,3.0e+00\n1.0e+01,2.0e+00\n",
        "  step,   loss\n     5,      3\n    10,      2\n",
        "step,loss\n5,tensor(3.)\n10,\"tensor(2., device='cuda:0')\"\n",
        "step,loss\n5,3\n10,2\n".encode("utf-16"),
        "step,loss,café\n5,3,é\n10,2,\0\n".encode("cp1252"),
        "step loss\n5 3\n10 2\n",
        "step 5 loss 3\n8\nstep 10 loss 2\n9\n",
        '{"step": [5, 10], "loss": [3, 2]}',
        'Starting\n{"step": 5, "loss": 3}\nSaved\n{"step": 10, "loss": 2}',
        "step,loss\n5,3\nstep,loss\n10,2,\n",
        gzip.compress(b"step,loss\n5,3\n10,2\n", mtime=0),
        '\ufeff{"step": 5, "loss": 3}\r\n\r\n{"step": 10, "loss": 2}',
    ],
)
def test_the_way_a_file_was_saved_does_not_matter(read, text):
    log = read(text)
    assert list(points(log).values()) == [{5: 3.0, 10: 2.0}] and log.notes == []


@pytest.mark.parametrize(
    "text",
    [
        "step,loss,lr\n5,3,1\n10,2",
        "step,loss\n5,3\n10,2.5e-",
        '"step","loss"\n"5","3"\n"10","2',
        '{"step": 5, "loss": 3}\n{"step": 10, "loss": 2',
    ],
)
def test_a_cut_last_line_is_left_out_with_a_note(read, text):
    log = read(text)
    assert points(log) == {"loss": {5: 3.0}} and "incomplete" in log.notes[0]


def test_a_restart_is_a_new_stretch_whatever_its_steps(read):
    text = "epoch,step,loss\n0,1,5\n0,2,4\n1,3,nan\n0,2,4.5\n1,3,3\n1,3,\n"
    log = read(text)
    assert points(log) == {"loss": {1: 5.0, 2: 4.0, 3: "nan"}, "loss after restart 1": {2: 4.5, 3: 3.0}}
    assert "1 restart, first from step 3 to 2" in log.notes[0]
    assert points(read(text, step="none")) == {
        "loss": {0: 5.0, 1: 4.0, 2: "nan"},
        "loss after restart 1": {3: 4.5, 4: 3.0},
    }


def test_steps_that_begin_again_with_each_epoch_or_are_in_no_order_are_no_restart(read):
    log = read("epoch,step,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n")
    assert points(log) == {"loss": {0: 4.0, 1: 3.0, 2: 2.0, 3: 1.0}} and "counted on" in log.notes[0]
    steps = random.Random(0).sample(range(50), 50)
    assert points(read("step,loss\n" + "".join(f"{s},{s + 1}\n" for s in steps))) == {
        "loss": {s: s + 1 for s in steps}
    }


def test_several_losses_are_all_read_and_text_among_numbers_is_left_out(read):
    assert points(read("lr,MSELoss,lm_ce_loss\n" + "1,,\n" * 6 + "1,2,7\n1,1,7\n")).keys() == {
        "MSELoss",
        "lm_ce_loss",
    }
    assert points(read("step,loss\ncount,nats\n1,2\n")) == {"loss": {1: 2.0}}
    log = read('step,g_loss,d_loss,unused_loss\n"1,000",2,3,0\n"2,000",oops,4,0\n"3,000",1,5,0\n')
    assert points(log) == {"d_loss": {1000: 3.0, 2000: 4.0, 3000: 5.0}, "g_loss": {1000: 2.0, 3000: 1.0}}
    assert 'line 3 has "oops"' in log.notes[0]


def test_what_tensorboard_writes_for_several_runs_and_for_a_restart(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for folder, first, losses in [
        ("a/train", 0, [4, 3, math.nan]),
        ("a/validation", 2, [5]),
        ("a/train", 1, [2.5, 2, 1.5]),
        ("b", 7, [9, 8]),
    ]:
        with SummaryWriter(tmp_path / folder) as writer:
            for step, loss in enumerate(losses, first):
                writer.add_scalar("loss", loss, step, new_style=folder == "b")
                writer.add_scalar("accuracy", 0.5, step)
                writer.add_text("loss/notes", "text", step)
    assert points(read_log(tmp_path)) == {
        "a - loss": {0: 4.0, 1: 3.0, 2: "nan"},
        "a - validation/loss": {2: 5.0},
        "a - loss after restart 1": {1: 2.5, 2: 2.0, 3: 1.5},
        "b - loss": {7: 9.0, 8: 8.0},
    }
    (file,) = (tmp_path / "b").iterdir()
    assert points(read_log(file)) == {"loss": {7: 9.0, 8: 8.0}}
    file.write_bytes(file.read_bytes()[:-3])
    assert "cut short or damaged" in read_log(file).notes[0]
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="holds none"):
        read_log(file)


def test_tensorboards_download_is_known_by_the_tag_in_its_name(read):
    text = "Wall time,Step,Value\n1.5,10,3\n2.5,20,2\n"
    for name, content in {
        "run-.-tag-loss.csv": text,
        "a.csv": text,
        "a.json": "[[1.5, 10, 3], [2.5, 20, 2]]",
    }.items():
        assert points(read(content, name)) == {"Value": {10: 3.0, 20: 2.0}}
    assert read(text, "run-a-tag-eval_loss.csv").stretches[0].val_losses
    with pytest.raises(InputError, match=r'--loss NAME\. Columns: "Wall time", "Step", "Value"'):
        read(text, "run-a-tag-accuracy.csv")


def test_without_a_step_it_counts_epochs_or_else_rows(read):
    assert points(read("epoch,loss\n1,3\n2,2\n")) == {"loss": {1: 3.0, 2: 2.0}}
    log = read("epoch,loss\n1,3\n1,2\n")
    assert points(log) == {"loss": {0: 3.0, 1: 2.0}} and "count the values" in log.notes[0]


def test_flags_pick_columns(read):
    log = read("t,y,g,v,loss\n7,1,2,3,4\n", loss="y", step="t", grad_norm="g", val_loss="v")
    assert points(log) == {"y": {7: 1.0}, "g": {7: 2.0}, "v": {7: 3.0}}
    log = read("step,loss,grad_norm,val_loss\n7,1,2,3\n", grad_norm="none", val_loss="none")
    assert points(log) == {"loss": {7: 1.0}}


@pytest.mark.parametrize(
    ("text", "picks", "says"),
    [
        (
            "step,y\n1,2\n",
            {},
            'no column of numbers that is named like a loss. Pick one with --loss NAME. Columns: "step"',
        ),
        ("t,y\n1,2\n", {}, 'is text that begins with "t,y", and no number in it is named like a loss'),
        ("step,loss\n1,2\n", {"loss": "los"}, 'no column "los". Pick one with --loss NAME. Columns: "step"'),
        ("step,loss,x\n1,2,\n", {"step": "x"}, 'no numbers in "x"'),
        ("step;loss\n1;1,234\n2;2.5\n", {}, "both commas and points"),
        ("step,loss\n0.5,2\n", {"step": "step"}, 'no count of steps in "step"'),
        ("step,loss,loss\n1,2,3\n", {}, 'several columns named "loss"'),
        ("step,loss\n1,2\n1,2,3,4\n", {}, "line 3, has 4 cells"),
        ('step,loss\n1,"2\n3,4\n5,6', {}, "line 2, has a quote that is not closed"),
        ('{\n"log_history": [{"loss": 1}', {}, "is not JSON"),
        ("[[3.0, 2.0]]", {}, "entry 1, is not an object"),
        (lines({"format_version": 99, "step": 0, "loss": 1}), {}, "Upgrade guardtrain"),
        ("step,loss\n", {}, "no number in it"),
        ("\n", {}, "is empty"),
        (b"\x80\x02weights\0", {}, "seems to be a binary file"),
    ],
)
def test_what_cannot_be_understood_is_refused_with_the_cause(read, text, picks, says):
    with pytest.raises(InputError) as refusal:
        read(text, "log.json", **picks)
    assert says in str(refusal.value)


def test_a_folder_gives_its_latest_checkpoint_or_its_only_log(tmp_path):
    def put(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    with pytest.raises(InputError, match="holds no log"):
        read_log(tmp_path)
    put("hf/checkpoint-900/trainer_state.json", json.dumps({"log_history": HF_ROWS[:1]}))
    latest = put("hf/checkpoint-1000/trainer_state.json", json.dumps({"log_history": HF_ROWS}))
    assert read_log(tmp_path / "hf").path == latest
    export = put("downloads/export.csv", "loss\n1\n")
    assert read_log(export.parent).path == export
    for version in (0, 1):
        put(f"lightning_logs/version_{version}/metrics.csv", "loss\n1\n")
    with pytest.raises(InputError, match=r"several logs.*version_0.*version_1"):
        read_log(tmp_path / "lightning_logs")
