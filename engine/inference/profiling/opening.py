"""From a request to the loop that serves it."""

from pathlib import Path

from engine.inference.profiling.loop import Loop
from engine.inference.profiling.spec import RunSpec
from engine.model.sources import resolve
from engine.progress import Progress
from engine.records.names import without_folders


def open_loop(request: RunSpec, progress: Progress) -> Loop:
    kind = Loop
    if request.load.audio is not None:
        from engine.inference.profiling import audio, speech  # text models need not load the sound libraries

        next(audio.windows(request.load.audio))  # a bad file is refused before a model is downloaded
        kind = speech.SpeechLoop
    path = resolve(request.model, progress)
    loop = kind(path, request.settings, request.load, progress)
    name = without_folders(request.model)
    is_only_its_folder = name in (".", "..") or path.parent == Path(request.model).expanduser()
    if not is_only_its_folder:
        loop.given_name = name.encode(errors="replace").decode()  # A file's name need not be valid UTF-8.
    return loop
