"""What labs 10 to 14 build on: a decoder, its fused kernels, and tools for its graphs."""
