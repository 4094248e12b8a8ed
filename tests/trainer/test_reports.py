"""What a rank says of its pace, and what it keeps out of its log."""

from types import SimpleNamespace

from fusefleet.configs.events import LayerStats, Note
from fusefleet.run_folder.folder import RunFolder
from fusefleet.trainer.reports import meter
from fusefleet.trainer.reports.reporter import Reporter


def reading_after(monkeypatch, *seconds):
    """On rank 0 of two, whose other rank computes for 0.1 s a step."""

    def add_the_other(figures):
        figures[0, 1] = 0.1

    clock = iter(moment for each in seconds for moment in (0, each))
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=clock.__next__, monotonic=lambda: 0))
    pace = meter.SpeedMeter(SimpleNamespace(rank=0, size=2, waited_s=0, sum=add_the_other), print)
    for _ in seconds:
        with pace.measuring(8):
            pass
    reading = pace.read()
    return reading["compute_s"], reading["slow_rank"]


def test_a_launchs_first_step_is_in_no_mean_and_blames_no_rank(monkeypatch):
    assert reading_after(monkeypatch, 9, 0.1, 0.1) == ((0.1, 0.1), None)
    assert reading_after(monkeypatch, 9) == ((9, 0.1), None)
    assert reading_after(monkeypatch, 0.1, 9) == ((9, 0.1), 0)


def test_layer_statistics_are_events_and_not_lines_of_the_log(tmp_path, capsys):
    report = Reporter(run := RunFolder(tmp_path), 0, print)
    with report.log_file:
        report.event(LayerStats(step=1, layer="fc", tensors={}))
        report.event(Note(message="hello"))
    assert [event["type"] for event in run.read_events()] == ["layer_stats", "note"]
    assert run.log_path(0).read_text()[20:] == capsys.readouterr().err == "note: hello\n"
