"""Steps 1-5 over a tile of examples, with explicit SIMD vectors. Start reading at `steps`."""
