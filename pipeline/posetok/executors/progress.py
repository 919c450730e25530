"""A bar on a terminal; now and then a plain line in a log."""

import logging
import sys
import time

log = logging.getLogger(__name__)

_LOG_EVERY_S = 10


class Progress:
    def __init__(self, total: int, unit: str = "inputs") -> None:
        self._total, self._unit = total, unit
        self._logged_at = time.monotonic()
        self._logged: tuple[int, str] | None = None
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # Its thread would not survive the workers' forks.
            self._bar = tqdm(total=total, unit=f" {unit}", leave=False, dynamic_ncols=True)

    def show(self, done: int, note: str = "") -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
            self._bar.set_postfix_str(note)
        elif (done, note) != self._logged:
            due = time.monotonic() - self._logged_at >= _LOG_EVERY_S
            if due or done == self._total or self._logged is None:
                log.info("%d of %d %s%s", done, self._total, self._unit, note and f"; {note}")
                self._logged_at, self._logged = time.monotonic(), (done, note)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
