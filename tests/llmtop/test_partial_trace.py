from llmtop.engine.analysis import whole_run
from llmtop.output.export_size import trace_warning
from tests.synthetic import served


def test_a_trace_of_a_long_watch_says_that_it_lacks_the_earlier_passes(monkeypatch):
    monkeypatch.setattr(whole_run, "KEPT_STEPS", 10)
    monkeypatch.setattr(whole_run, "SUMMED_AT_A_TIME", 5)
    made = served()
    watch = whole_run.WholeRun(made.header)
    for record in made.records():
        watch.add(record)
    assert trace_warning(made, "all") is None
    assert "holds the latest 11 passes" in trace_warning(watch.recording(), "all")  # of 56, summed in fives
