"""The instructor's side of the course: building, grading and reporting."""

import course_utils  # noqa: F401  (it keeps this package's earlier import paths working too)
