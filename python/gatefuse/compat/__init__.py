"""Other libraries' functions under their own names and conventions, for PyTorch tensors.

Import the one that you need: `flashinfer`, `vllm`, `liger`, `transformer_engine` or `functional`.
"""
