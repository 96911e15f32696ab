"""The mechanism that every lab shares: declaring cases, running them and reporting."""
