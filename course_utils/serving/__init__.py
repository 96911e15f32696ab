"""What labs 10 to 14 build on: a decoder, its fused kernels, lowering, ranks and lanes."""
