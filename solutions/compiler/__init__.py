"""`CompilerBackend`, and those of its stages that answer no exercise."""
