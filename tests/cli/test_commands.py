import re
import subprocess
import sys

import pytest
import torch
import yaml

from benchmarks.harness import compose, run
from guardtrain.cli.doctor import examine
from guardtrain.cli.recipes import find_recipes
from guardtrain.faults.standins import BadConversion
from guardtrain.trainer.config import parse
from tests.support.cli import QUICK, events, guardtrain, refused


def test_help_lists_the_recipes_and_imports_no_torch(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_text("# My own run\nseed: 3\n")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "guardtrain", "--help"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert all(name in done.stdout for name in ("te_llama", "native_llama", "My own run", "bisect"))
    assert "guardtrain.cli.main" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize("name", find_recipes())
def test_every_recipe_is_valid_and_described(name):
    assert parse(compose(f"recipe={name}")).trainer.max_steps > 0
    assert find_recipes()[name].description


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("recipe=te_lama", "Did you mean te_llama? Choices: "),
        ("te_llama", "write recipe=te_llama"),
        ("comapre", "Did you mean compare?"),
        ("trainer.max_step=5", "Did you mean max_steps?"),
        ("+trainer.max_step=5", "Did you mean max_steps?"),
        ("model.te_kwargs.bias=true", "write ++model.te_kwargs.bias="),
        ("guards=of", "Choices: default, heal, off"),
        ("model.backend=cuda", "'native' or 'te'"),
        ("trainer.max_steps=0", "trainer.max_steps=0 is not valid"),
        ("seed=0,1", "Add -m"),
        ("model.n_heads=5", "Choices: 1, 2, 4, 8"),
        ("trainer.devices=3", "multiple of 3"),
        ("data.path=absent.txt", "absent.txt does not exist"),
        ("data.path=vide_é.txt", "vide_é.txt is empty"),
        ("data.path=short.txt", "Add data, or lower data.seq_len"),
        ("data.encoding=klingon", "no text encoding"),
        ("recipe=broken", "broken.yaml, line 2"),
        ("recipe=loop", "give yours another name"),
        ("recipe=unguarded", "defaults: [{override /guards: 'off'}]"),
        ("seed=0,1 -m output_dir=short.txt", "short.txt. Check the path"),
        ("recipe=native_llama optimizer.lr=abc wandb.mode=disabled", "lr='abc'"),
        ("++model.te_kwargs.hiden_dropout=0", "Did you mean hidden_dropout?"),
        ("recipe=native_llama ++guards.spike.windw=3", "Did you mean window?"),
        ("recipe=native_llama optimizer.lr=-1 wandb.mode=disabled", "optimizer: Invalid learning rate"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line_and_leaves_nothing(arguments, complaint, tmp_path):
    (tmp_path / "vide_é.txt").touch()
    (tmp_path / "short.txt").write_text("too little")
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/broken.yaml").write_text("model:\n\tdim: 3\n")
    (tmp_path / "recipes/loop.yaml").write_text("defaults: [loop]\n")
    (tmp_path / "recipes/unguarded.yaml").write_text("guards: off\n")
    assert complaint in refused(*arguments.split(), cwd=tmp_path)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("config.yaml", "-m hydra.sweep.dir=."),
        ("metrics.jsonl", "hydra.run.dir=0"),
        ("report.html", "output_dir=0"),
        ("checkpoints/step-100/model.pt", "output_dir=0"),
    ],
)
def test_a_folder_with_somebody_elses_files_is_refused(name, where, tmp_path):
    (mine := tmp_path / "0" / name).parent.mkdir(parents=True)
    mine.write_text("my: own")
    assert "0 is not a guardtrain run" in refused(*where.split(), cwd=tmp_path)
    assert [(p, p.read_text()) for p in (tmp_path / "0").rglob("*") if p.is_file()] == [(mine, "my: own")]


def test_a_users_recipe_inherits_in_any_encoding(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.YML").write_text(
        "defaults:\r\n  - te_llama_fp8\r\nmodel:\r\n  fp8: delayed\r\n", "utf-16"
    )
    model = yaml.safe_load(guardtrain("recipe=mine", "--cfg", "job", cwd=tmp_path).stdout)["model"]
    assert (model["backend"], model["fp8"]) == ("te", "delayed")


def test_doctor_passes_here():
    output = guardtrain("doctor", "--device", "cpu").stdout
    assert "reference kernels" in output and output.count("  ok ") == 12
    assert re.search(
        r"TE kernels on a GPU +(NVIDIA's|none\. .* does not load on cuda \(.+\)\. .* Run )", output
    )


def test_doctor_names_a_bad_conversion(capsys):
    with BadConversion():
        assert examine("cpu") == 1
    # torch's bf16 norm ends in such a conversion.
    assert "bf16 conversion, rms norm bf16." in capsys.readouterr().err


def test_bisect_pins_a_fault_between_two_probes(tmp_path):
    fault = "faults=[{target:activation_gradient,where:blocks.1.layernorm_mlp,"
    fault += "kind:scale,factor:1.2,step:13,lasting:true}]"
    seen = run(
        *QUICK,
        fault,
        "trainer.max_steps=22",
        "guards.probe.every_n_steps=10",
        "checkpoint.every_n_steps=8",
        f"output_dir={tmp_path}",
    )
    assert [(event["step"], event["last_agreed_step"]) for event in seen.events] == [(20, 10)]
    run(*QUICK, "recipe=native_llama", "trainer.max_steps=23", f"output_dir={tmp_path}", "checkpoint.keep=9")
    output = guardtrain("bisect", tmp_path).stdout
    assert "step-00000008" in output and "First divergence: step 13, in blocks.1" in output
    assert events(tmp_path / "bisect")[0]["phase"] == "backward" and len(events(tmp_path)) == 1


def test_bisect_blames_settings_that_changed_on_a_resume(tmp_path):
    job = (*QUICK, "guards.probe.every_n_steps=10", "trainer.max_steps=6", f"output_dir={tmp_path}")
    run(*job, "trainer.stop_after_step=3")
    run(*job, "++model.te_kwargs.hidden_dropout=0.1")
    output = guardtrain("bisect", tmp_path).stdout
    assert "step 4, where the run resumed with" in output and "hidden_dropout=0.1" in output


def test_a_dead_model_is_not_exported(tmp_path):
    fault = "faults=[{target:weight,where:blocks.1,step:1}]"
    run(*QUICK, "recipe=native_llama", "guards=off", fault, "trainer.max_steps=3", f"output_dir={tmp_path}")
    assert "has NaN or absurd values in" in refused("export", tmp_path, cwd=tmp_path)


def test_an_export_loads_in_transformers_with_the_same_logits(tmp_path):
    from transformers import AutoModelForCausalLM

    from guardtrain.trainer.checkpoint_io import read_weights
    from tests.support.llama import TOKENS, build, relative

    trained = run(
        *QUICK,
        "trainer.max_steps=5",
        "model.tie_embeddings=true",
        "model.rope_base=500",
        f"output_dir={tmp_path}",
    )
    guardtrain("export", tmp_path)
    saved = read_weights(tmp_path / "checkpoints/step-00000005")
    ours = build(parse(trained.config).model, lambda name, shape: saved[name])
    with torch.no_grad():
        assert (
            relative(AutoModelForCausalLM.from_pretrained(tmp_path / "export")(TOKENS).logits, ours(TOKENS))
            < 1e-5
        )
    assert "not an empty folder" in refused("export", tmp_path, cwd=tmp_path)


@pytest.mark.parametrize("command", ["report", "compare", "bisect", "replay", "export"])
def test_a_folder_that_is_no_run_is_refused(command, tmp_path):
    assert str(tmp_path) in refused(command, tmp_path, cwd=tmp_path)
