import json
import resource
import signal
import sys

import psutil

from tests.probing import Probed, llmtop_run
from tests.programs import PATIENCE_SECONDS, llama_server


def test_a_recording_that_runs_out_of_room_costs_the_report_no_request(tiny, tmp_path):
    with llama_server(tiny, prefix=llmtop_run(tmp_path)) as server:
        # A limit on the size of the worker's files fails a write as a full disk does.
        children = psutil.Process(server.process.pid).children()
        (worker,) = [child for child in children if child.cmdline()[0] == sys.executable]
        room = (tmp_path / "recording.json").stat().st_size + 2000
        worker.rlimit(resource.RLIMIT_FSIZE, (room, room))
        for number in range(8):
            Probed(server, tmp_path).complete([5 + number, 6, 7, 8], 12, ignore_eos=True)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(PATIENCE_SECONDS)
        assert "Recording to" in server.log()
    serving = json.loads((tmp_path / "report.json").read_text())["serving"]
    assert (serving["requests"], serving["generated_tokens"]) == (8, 96)
