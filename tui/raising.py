"""The base of llmtop's apps, which leaves their failures to the caller."""

from typing import TypeVar

from textual.app import App
from textual.worker import WorkerFailed

Result = TypeVar("Result")


class RaisingApp(App[Result]):
    """Textual would print a traceback with the value of every variable, and exit with 1, as a failed gate does.

    It has no public hook for this, so the two private names below are covered by a test in a real terminal.
    """

    def run_or_raise(self) -> Result | None:
        """Run the app. If it fails, raise its exception once the terminal is restored."""
        result = self.run()
        if isinstance(self._exception, WorkerFailed):
            raise self._exception.error
        if self._exception is not None:
            raise self._exception
        return result

    def _print_error_renderables(self) -> None:
        if self._exception is None:
            super()._print_error_renderables()
