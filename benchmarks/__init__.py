"""Measurements that the docs quote. No test and no mark depends on them."""
