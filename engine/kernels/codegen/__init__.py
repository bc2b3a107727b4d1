"""Turns Python functions into machine code for this processor, through llvmlite."""
