"""Opens pickles of release 0.1, which hold a whole plan. Of that only `save` is still needed."""

from typing import Any

from gatefuse.torch._linear.mlp import Save
from gatefuse.torch._patch.planner import Planner


class Plan:
    def __new__(cls, form: Any, choice: Any, save: Save, bypassed: Any) -> Any:
        return Planner(save, False)


class _Forgotten:
    def __new__(cls, *fields: Any) -> Any:
        return None


Dense = Experts = Choice = _Forgotten
