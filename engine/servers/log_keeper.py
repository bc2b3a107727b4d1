"""A process that empties a program's log whenever it is too large, also while llmtop is suspended or gone.

It runs as a script, with the log as its standard input, and ends when the log's last writer has. To stay small, it
imports nothing of llmtop.
"""

import os
import sys
import time

MOST_BYTES = 32 << 20
SECONDS_BETWEEN_CHECKS = 0.5
LOG = 0

if sys.platform != "win32":
    import fcntl

    def has_writers() -> bool:
        """The writers share one open file, whose lock lasts until all of them have closed it."""
        try:
            fcntl.flock(LOG, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def keep() -> None:
        """Go on in a process that llmtop need not wait for, as long as the log has writers."""
        if os.fork():
            return
        while has_writers():
            if os.fstat(LOG).st_size > MOST_BYTES:
                os.ftruncate(LOG, 0)
            time.sleep(SECONDS_BETWEEN_CHECKS)

    if __name__ == "__main__":
        keep()
