"""Operations of a forward pass: each has a numpy reference and generated vector code."""
