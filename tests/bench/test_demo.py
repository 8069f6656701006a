import tilestep as ts
from tilestep.cli import main


def test_the_demo_checks_each_operator(monkeypatch, capsys):
    gru = ts.gru
    monkeypatch.setattr(ts, "gru", lambda x, *weights: gru(x * 1.001, *weights))
    assert main(["demo"]) == 1
    checks = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:4]}
    assert checks == {"ts.lstm": "ok", "ts.gru": "WRONG", "ts.repeat_interleave": "ok"}
