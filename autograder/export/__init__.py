"""What leaves a course: marks, tables, feedback, the class report and files for an LMS."""
