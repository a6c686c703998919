"""Float functions without an instruction, as vector arithmetic. A GPU has no libm to call.

Results are within 4 units in the last place, with or without fused multiply-adds, except where
`float32` says otherwise. NaN, infinity, signed zeros and subnormals are as in NumPy.
"""
