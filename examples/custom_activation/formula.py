"""The second of two edits: the float64 formula, as a pytest plug-in. See README.md."""

import oracle

oracle.FORMULAS["hardswish"] = lambda g, u, knee: (
    g * (oracle.clip(g, -knee, knee) + knee) / (2 * knee),
    u,
)
