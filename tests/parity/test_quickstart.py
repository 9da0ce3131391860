import memojax
from memojax import cli


def test_the_quick_start_at_a_small_size(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["run", "--train_per_class=32"]) == 0
    assert "proves nothing about the model" in " ".join(capsys.readouterr().out.split())
    assert memojax.open_run("runs/quickstart").ranking["min_f1_last_epoch"][0].as_py() > 0.5
    assert (tmp_path / "runs/quickstart/report.html").exists()
