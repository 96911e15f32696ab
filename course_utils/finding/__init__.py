"""The miscompile finder: it writes small programs, and tries a pass on each."""
