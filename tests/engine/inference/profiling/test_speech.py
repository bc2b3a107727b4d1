from contextlib import closing

import numpy as np
import pytest
import soundfile

import llmtop
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.inference.profiling.audio import windows
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve
from tests import whisper
from tests.helpers import refusal, run, run_json
from tests.synthetic import with_slower_phase


def tones(rate, seconds=2):
    time = np.arange(round(rate * seconds)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * time) + 0.1 * np.sin(2 * np.pi * (900 + 300 * time % 600) * time)).astype(
        "f"
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return whisper.write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def talk(tmp_path):
    soundfile.write(tmp_path / "tälk 1.WAV", tones(16000), 16000, "FLOAT")
    return tmp_path / "tälk 1.WAV"


def listening(model, **settings):
    backend = open_backend(ModelFile(resolve(str(model), silent)), Settings(threads=2, cache_type="f32", **settings))
    backend.spectrogram(tones(16000))
    backend.encode()
    return closing(backend)


@pytest.fixture(scope="module")
def encoding(model):
    with listening(model) as backend:
        return whisper.plain_encoding(backend.mel[1:-1].astype(float))


def test_the_spectrogram_equals_that_of_transformers(model):
    """The values are WhisperFeatureExtractor's for the same samples."""
    expected = {
        (0, 0): 0.90448,
        (0, 70): -0.02153,
        (50, 11): 1.32728,
        (100, 37): 1.00235,
        (150, 44): -0.59304,
        (200, 60): 0.08781,
        (2999, 5): -0.67271,
    }
    with listening(model) as backend:
        assert {cell: backend.mel[1:-1][cell] for cell in expected} == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("settings", [{"batch": 1}, {"batch": 5}, {"kernels": "reference"}])
def test_logits_equal_plain_numpys(model, encoding, settings):
    ids = list(range(10, 30))
    with listening(model, **settings) as backend:
        batches = (ids[first : first + backend.settings.batch] for first in range(0, 20, backend.settings.batch))
        ours = np.concatenate([backend.all_logits(batch).copy() for batch in batches])
    np.testing.assert_allclose(ours, whisper.plain_logits(encoding, ids), atol=2e-4)


@pytest.mark.parametrize("language", [None, "DE-at"])
def test_the_greedy_transcript_equals_plain_numpys(model, encoding, talk, language):
    heard = whisper.ENGLISH + whisper.plain_logits(encoding, [whisper.START])[0, whisper.ENGLISH :][:2].argmax()
    ids = [whisper.START, whisper.GERMAN if language else heard, whisper.TRANSCRIBE, whisper.UNTIMED]
    while len(ids) < whisper.CONTEXT and ids[-1] != whisper.END:
        logits = whisper.plain_logits(encoding, ids)[-1]
        logits[whisper.SUPPRESSED + [whisper.END] * (len(ids) == 4)] = -np.inf
        ids.append(logits.argmax())
    report = llmtop.profile(model, audio=talk, language=language, cache_type="f32")
    assert report.text == "".join(chr(97 + token) for token in ids[4:] if token < whisper.END) != ""


def test_phases_are_timed_and_counted(model, talk, tmp_path):
    flags = "--audio", talk, "-n", 3, "-r", 2, "--record", tmp_path / "run.json", "--assert-rtf", 1e-9
    report = run_json("profile", f"{model}:Q8_0", *flags, code=1)
    assert report["audio_s"] == 2 and report["rtf"] == pytest.approx(sum(report["phases"].values()) / 2000)
    assert {"mel_ms", "encode_ms", "decode_ms"} < report["phases"].keys() and report["decode"]["tokens"] == 6
    macs = {
        row["name"]: row["macs_per_token"] * 1500
        for row in report["other_phases"]["encode"]["stages"]
        if row["macs_per_token"]
    }
    assert macs["encoder.conv1"] == pytest.approx(3000 * 3 * 80 * 64)
    assert macs["encoder.attn_core"] == pytest.approx(2 * 1500 * 1500 * 64)
    assert macs["cross_k"] == pytest.approx(2 * 1500 * 64 * 64)
    assert "encoder.conv2" in run("profile", tmp_path / "run.json", "--format", "flamegraph").stdout

    # A second of speech costs all of its phases, so an encoder at half speed adds its own time once more.
    recorded = llmtop.load(tmp_path / "run.json")
    change = llmtop.diff(recorded, with_slower_phase(recorded, "encode", 2))
    assert change.ratio == pytest.approx(1 + report["phases"]["encode_ms"] / sum(report["phases"].values()))
    ratios = {stage.name: stage.ratio for stage in change.stages}
    assert (ratios["encoder.conv1"], ratios["output"]) == pytest.approx((2, 1))


def test_a_sweep_is_of_the_real_time_factor(model, talk):
    first, second = run_json("bench", model, "--audio", talk, "-t", "1,2", "-r", 1, "-n", 2)["sweeps"][0]["points"]
    assert second["speedup"] == pytest.approx(first["rtf"] / second["rtf"])


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 8000, 1), ("a.flac", 44100, 2), ("a.ogg", 22050, 1), ("a.mp3", 48000, 2)]
)
def test_audio_as_people_have_it(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.outer(tones(rate, 1), [1] if channels == 1 else [0.5, 1.5]), rate)
    (samples,) = windows(str(tmp_path / name))
    assert len(samples) == 16000 and np.abs(samples - tones(16000, 1))[800:-800].max() < 0.03


def test_long_audio_is_cut_at_a_pause_and_loses_nothing(tmp_path):
    sound = tones(16000, 70)
    sound[27 * 16000 : round(27.1 * 16000)] = 0
    soundfile.write(tmp_path / "long.wav", sound, 16000, "FLOAT")
    pieces = list(windows(str(tmp_path / "long.wav")))
    assert len(pieces[0]) / 16000 == 27.05 and len(pieces) == 3
    np.testing.assert_array_equal(np.concatenate(pieces), sound)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("WHISPER", "--audio FILE"),
        ("TEXT --audio TALK", "is a text model"),
        ("WHISPER --audio absent.wav", "is missing"),
        ("WHISPER --audio empty.wav", "is empty"),
        ("WHISPER --audio header.wav", "holds no sound"),
        ("WHISPER --audio TEXT", "as audio"),
        ("WHISPER --audio TALK --language xx", "Choose from de, en"),
        ("WHISPER --audio TALK -p hello", "takes no prompt"),
        ("WHISPER --audio TALK -c 25", "knows 24 positions"),
        ("WHISPER --audio TALK --engine llama.cpp", "--engine numpy"),
    ],
)
def test_bad_input_gets_one_line(model, tiny, talk, tmp_path, arguments, cause):
    (tmp_path / "empty.wav").touch()
    soundfile.write(tmp_path / "header.wav", np.zeros(0), 16000)
    names = {"WHISPER": model, "TEXT": tiny, "TALK": talk}
    assert cause in refusal("profile", *(names.get(word, word) for word in arguments.split()), cwd=tmp_path)
