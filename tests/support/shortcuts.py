"""Work that no test needs. Importing this skips it, for the whole process."""

import os
from contextlib import ExitStack
from functools import cache

import nbgrader.api
from sqlalchemy import Engine, event

from course_utils.torch_private import without_unread_logs

# For each new gradebook, nbgrader spends seconds asking a new process for the same version.
nbgrader.api.get_alembic_version = cache(nbgrader.api.get_alembic_version)

# No test cuts the power, so none need wait for the disk.
os.fsync = lambda descriptor: None
event.listen(Engine, "connect", lambda database, _: database.execute("PRAGMA synchronous = OFF"))

(_for_good := ExitStack()).enter_context(without_unread_logs())
