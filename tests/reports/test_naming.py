"""Scans and pages name the right run, curve and file."""

from guardtrain.records.folder import RunFolder
from guardtrain.reports.comparison import compare
from guardtrain.reports.log import read_log
from guardtrain.reports.pages import write_comparison, write_report
from guardtrain.reports.run import Run
from guardtrain.reports.scan import scan


def test_tensorboard_folders_without_latin_letters_are_runs_of_their_own(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for name in ("基线", "实验"):
        with SummaryWriter(tmp_path / name) as writer:
            for step in range(3):
                writer.add_scalar("loss", 3 - step, step)
    assert {(each.run, each.restart) for each in read_log(tmp_path).stretches} == {("基线", 0), ("实验", 0)}


def test_gradient_norms_are_not_counted_as_validations(tmp_path):
    def verdict(*validated):
        rows = [
            f"{step},{1 + step % 3 / 10},{3 - step / 100 if step in validated else ''}" for step in range(60)
        ]
        (tmp_path / "log.csv").write_text("\n".join(["step,grad_norm,val_loss", *rows, ""]))
        return scan(read_log(tmp_path / "log.csv")).verdict()

    assert verdict(20, 40).endswith("in 2 values of the validation loss, from step 20 to 40.")
    assert verdict(20).startswith("Too few rows")


def test_a_comparison_links_to_our_report_and_not_to_a_file_that_has_its_name(tmp_path):
    folder = RunFolder(tmp_path / "a")
    folder.continue_from(0)
    folder.write_summary({"status": "finished", "steps": 0})
    folder.report.write_text("somebody else's")

    def page():
        return write_comparison(compare([tmp_path]), tmp_path / "comparison.html").read_text(encoding="utf-8")

    assert 'href="./a/' not in page()
    report = write_report(Run.load(folder.path))
    assert f'href="./a/{report.name}"' in page()
