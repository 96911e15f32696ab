"""`compile-course`, the student's command."""
