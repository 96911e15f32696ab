"""A paper for each student, and the keys."""
