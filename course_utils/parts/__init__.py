"""The ready-made pieces that single labs build on: kernels, wiring and worked examples."""
