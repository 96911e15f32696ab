"""Ways to try an answer on a program, for the cases of several labs."""
