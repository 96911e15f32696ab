"""`find_miscompile`: it writes small programs, and tries a pass on each."""
