"""Runs two real models with their MLPs on gatefuse, and compares their text with the stock one's.

Needs `pip install transformers sentencepiece`, and downloads 600 MB on the first run.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import gatefuse.torch as gf


class FusedMLP(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, act: str) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.act = gate, up, down, act

    def forward(self, x: Tensor) -> Tensor:
        return self.down(gf.glu(self.gate(x), self.up(x), act=self.act))


def fuse_t5(model: nn.Module) -> None:
    for block in (*model.encoder.block, *model.decoder.block):
        mlp = block.layer[-1].DenseReluDense
        block.layer[-1].DenseReluDense = FusedMLP(mlp.wi_0, mlp.wi_1, mlp.wo, "gelu_tanh")


def fuse_llama(model: nn.Module) -> None:
    for layer in model.model.layers:
        layer.mlp = FusedMLP(layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj, "silu")


def same_text(name: str, loader: type, fuse: Callable[[nn.Module], None], prompt: str) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = loader.from_pretrained(name, dtype=torch.float32).to(device).eval()

    def generate() -> str:
        inputs = tokenizer(prompt, return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    stock = generate()
    fuse(model)
    fused = generate()
    print(f"{name}\n  stock:    {stock!r}\n  gatefuse: {fused!r}")
    return fused == stock


def main() -> None:
    translate = "Translate to German: The house is small, but the garden behind it is wonderful."
    models = [
        ("google/flan-t5-small", AutoModelForSeq2SeqLM, fuse_t5, translate),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, fuse_llama, "Gravity is"),
    ]
    matches = [same_text(*model) for model in models]
    if not all(matches):
        sys.exit("The texts differ.")


if __name__ == "__main__":
    main()
