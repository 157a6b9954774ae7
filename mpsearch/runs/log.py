"""run.log, which gets all that the package logs while a command works in a run's folder."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpsearch.errors import InputError


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """It is only ever added to. A command that is refused takes its lines back, and so changes nothing."""
    logger, size = logging.getLogger("mpsearch"), path.stat().st_size if path.exists() else None
    handler, before = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"), vars(logger).copy()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # or the root's handlers would get the debugging lines, whatever its level
    try:
        yield
    except InputError:
        if size is None:
            path.unlink()
        else:
            os.truncate(path, size)
        raise
    except BaseException:
        logger.debug("Stopped by an error", exc_info=True)
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
        logger.setLevel(before["level"])
        logger.propagate = before["propagate"]
