"""Seeded inputs."""

import torch


def randn(device, *shape, dtype=torch.float32, grad=False, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_(grad)
