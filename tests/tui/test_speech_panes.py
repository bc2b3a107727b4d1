import numpy as np
import soundfile

from llmtop.requests import make_run_spec
from llmtop.tui.sources import Live
from tests import whisper
from tests.tui.test_dashboard import driving


async def test_the_encoders_phases_count_frames(tmp_path, tmp_path_factory):
    soundfile.write(tmp_path / "talk.wav", np.sin(np.arange(16000) / 5), 16000)
    model = whisper.write_whisper(tmp_path_factory.mktemp("whisper"))
    request = make_run_spec(model, {"audio": str(tmp_path / "talk.wav"), "tokens": 4, "runs": 1}, interactive=True)
    async with driving(Live.of_own_loop(request), (160, 48)) as (press, _):
        assert "RTF" in await press(until="finished")
        assert "mel · last 3,000 frames" in await press("d")
        assert "encode · last 1,500 frames" in await press("d")
