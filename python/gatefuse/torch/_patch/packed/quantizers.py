"""transformers' own quantizers, without the steps that unpack. Only `keep_packed` imports this."""

from typing import Any

from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from gatefuse.torch._dispatch import PLAIN
from gatefuse.torch._patch.packed import compressed, stacks
from gatefuse.torch._patch.packed.formats import Unreadable, format_of
from gatefuse.torch._patch.packed.modules import PackedLinear, Packing

_WAY_OUT = "Load this checkpoint without keep_packed."


class _Keeping(HfQuantizer):
    def pack(self, model: Any, files: list[str]) -> None:
        raise NotImplementedError

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        try:
            if not kwargs.get("checkpoint_files"):
                raise Unreadable("the weights come from a state_dict, and not from files")
            self.pack(model, kwargs["checkpoint_files"])
        except Unreadable as reason:
            raise ValueError(f"gatefuse cannot keep it packed: {reason}. {_WAY_OUT}") from None

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        parent: Any = super()
        updated = parent.update_weight_conversions(weight_conversions, model)
        return [*updated, *stacks.for_token_scales(updated)]

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        for name, module in model.named_modules():
            own = module.parameters(recurse=False)
            if "_gatefuse_packing" in vars(module) and any(type(x) not in PLAIN for x in own):
                raise ValueError(f"gatefuse cannot keep it packed: {name} is sharded. {_WAY_OUT}")
        return super().postprocess_model(model, **kwargs)


class KeepingFP8(_Keeping, FineGrainedFP8HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Our kernels need no FP8 hardware."""

    def pack(self, model: Any, files: list[str]) -> None:
        block = self.quantization_config.weight_block_size
        stacks.pack_stacks(model, self, files, block, True)
        before = dict(model.named_modules())
        FineGrainedFP8HfQuantizer._process_model_before_weight_loading(self, model)
        for name, module in list(model.named_modules()):
            if isinstance(module, FP8Experts):  # the model's own class can be probed, and can run
                model.set_submodule(name, before[name])
            elif type(module) is FP8Linear:
                shape = module.out_features, module.in_features
                found = format_of(module._parameters, "weight", shape, block)
                layer: nn.Module = module
                layer.__class__ = PackedLinear
                vars(layer)["_gatefuse_packing"] = Packing({"weight": found}, True)
            elif isinstance(module, FP8Linear):
                raise Unreadable(f"{name} is a {type(module).__name__}")


class KeepingMXFP4(_Keeping, Mxfp4HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Our kernels need neither Triton nor anything from the hub."""

    def pack(self, model: Any, files: list[str]) -> None:
        if not stacks.pack_stacks(model, self, files, None, False):
            raise Unreadable("it has no MXFP4 blocks under the names of this model's experts")

    def get_load_operations(self) -> dict[str, Any]:
        return {}

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


class KeepingCompressed(_Keeping, CompressedTensorsHfQuantizer):
    def pack(self, model: Any, files: list[str]) -> None:
        """The projections load packed anyway."""
        config: Any = self.compressor.quantization_config
        schemes = [x for x in config.config_groups.values() if x.weights] if config else []
        blocks = {tuple(x.weights.block_structure or ()) for x in schemes} - {()}
        if len(blocks) > 1:
            raise Unreadable(f"it has blocks of scales of several sizes, {sorted(blocks)}")
        CompressedTensorsHfQuantizer._process_model_before_weight_loading(self, model)
        if self.quantization_config.is_quantization_compressed:
            tokens = any(x.input_activations for x in schemes)
            if stacks.pack_stacks(model, self, files, next(iter(blocks), None), tokens):
                for scheme in schemes:
                    compressed.check_scheme(scheme)


KEEPING = {
    FineGrainedFP8HfQuantizer: KeepingFP8,
    Mxfp4HfQuantizer: KeepingMXFP4,
    CompressedTensorsHfQuantizer: KeepingCompressed,
}
