"""The second of two edits: the float64 formula, as a pytest plug-in. See README.md."""

import gatefuse
import oracle

assert "hardswish" in gatefuse.activations(), "this gatefuse was built without hardswish.inc"

oracle.FORMULAS["hardswish"] = lambda g, u, knee: (
    g * (oracle.clip(g, -knee, knee) + knee) / (2 * knee),
    u,
)
