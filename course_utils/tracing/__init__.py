"""What lab 20 gives to a student's tracer: instructions, frames, traces, and rules for calls."""
