"""What every lab shares: declaring cases, running them, scoring them and `check`."""
