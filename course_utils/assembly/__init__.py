"""`compile-course assemble`: a student's answers, from several notebooks, as one compiler."""
