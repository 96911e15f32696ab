"""Work that no test needs. Importing this skips it, for the whole process."""

import os
from contextlib import ExitStack

from sqlalchemy import Engine, event

from course_utils.torch_private import without_unread_logs

# No test cuts the power, so none need wait for the disk.
os.fsync = lambda descriptor: None
event.listen(Engine, "connect", lambda database, _: database.execute("PRAGMA synchronous = OFF"))

(_for_good := ExitStack()).enter_context(without_unread_logs())
