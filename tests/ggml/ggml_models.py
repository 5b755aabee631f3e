"""GGUF models with random weights, written by llama.cpp's own Python package."""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "build/ggml/pinned/vendor/llama.cpp/gguf-py"))

import gguf

WORDS = 512


def write(path, architecture, layers, depth, width, weight_type="F32"):
    """llama has a split SwiGLU, phi3 a packed one, and gemma a split tanh GeGLU."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(WORDS)
    writer.add_context_length(4096)
    writer.add_block_count(layers)
    writer.add_embedding_length(depth)
    writer.add_feed_forward_length(width)
    writer.add_head_count(depth // 64)
    writer.add_layer_norm_rms_eps(1e-6)

    generator = np.random.default_rng(0)
    stored = gguf.GGMLQuantizationType[weight_type]

    def add_matrix(name, rows, columns):
        values = generator.standard_normal((rows, columns), np.float32) * columns**-0.5
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, stored), raw_dtype=stored)

    def add_norm(name):
        writer.add_tensor(f"{name}.weight", np.ones(depth, np.float32))

    add_matrix("token_embd", WORDS, depth)
    add_norm("output_norm")
    for block in (f"blk.{layer}" for layer in range(layers)):
        add_norm(f"{block}.attn_norm")
        add_norm(f"{block}.ffn_norm")
        for name in ("q", "k", "v", "output"):
            add_matrix(f"{block}.attn_{name}", depth, depth)
        if architecture == "phi3":
            add_matrix(f"{block}.ffn_up", 2 * width, depth)
        else:
            add_matrix(f"{block}.ffn_gate", width, depth)
            add_matrix(f"{block}.ffn_up", width, depth)
        add_matrix(f"{block}.ffn_down", depth, width)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
