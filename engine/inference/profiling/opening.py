"""Opens the loop that suits a `RunSpec`: the one for text, or the one for speech."""

from pathlib import Path

from llmtop.engine.common.progress import Progress
from llmtop.engine.inference.profiling.loop import Loop
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.model.sources import resolve
from llmtop.engine.records.names import without_folders


def open_loop(spec: RunSpec, progress: Progress) -> Loop:
    """Find the model's file, which may mean a download, and load it."""
    kind = Loop
    if spec.load.audio is not None:
        from llmtop.engine.inference.profiling import audio, speech  # text models need not load the sound libraries

        next(audio.windows(spec.load.audio))  # a bad file is refused before a model is downloaded
        kind = speech.SpeechLoop
    path = resolve(spec.model, progress)
    loop = kind(path, spec.settings, spec.load, progress)
    name = without_folders(spec.model)
    is_only_its_folder = name in (".", "..") or path.parent == Path(spec.model).expanduser()
    if not is_only_its_folder:
        loop.given_name = name.encode(errors="replace").decode()  # A file's name need not be valid UTF-8.
    return loop
