"""The activation inside a matrix product.

functions, moe and modules are the public side. They check shapes and allocate in traceable Python,
and reach the rest through two operators: one product (calls, then products), or a whole
differentiable layer (layer, then steps).
"""
