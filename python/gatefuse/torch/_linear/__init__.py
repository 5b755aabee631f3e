"""The activation inside a matrix product.

functions, mlp, moe and modules are the public side. They check shapes and allocate in traceable
Python, and reach the rest through operators: one product (calls, then products), or a whole
differentiable layer (layer, then operators, then steps or fp8_steps). usual_mlp and usual_moe are
short cuts past all of those.
"""
