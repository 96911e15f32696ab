"""The instructor's side of the course: building, grading and reporting."""
