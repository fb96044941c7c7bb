"""Downloads SmolLM2-135M-Instruct and writes it as a 16-bit GGUF file. Usage: convert_model.py OUTPUT_PATH

conda-forge's llama.cpp does not include convert_hf_to_gguf.py, so this uses llama.cpp's `gguf` library.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - registers bfloat16 with NumPy, which load_file requires
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE_NAMES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def add_hyperparameters(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_name(REPOSITORY)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, model_directory: Path) -> None:
    tokenizer = json.loads((model_directory / "tokenizer.json").read_bytes())
    token_ids = tokenizer["model"]["vocab"]
    tokens = sorted(token_ids, key=token_ids.get)
    control_tokens = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in control_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    gguf.SpecialVocab(model_directory, load_merges=True).add_to_gguf(writer)


def interleave_rotary_rows(weights: np.ndarray, head_count: int) -> np.ndarray:
    """Reorders each head's rows: Transformers rotates row i with row i + size / 2, and llama.cpp adjacent rows."""
    return weights.reshape(head_count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def add_tensors(writer: gguf.GGUFWriter, model_directory: Path, config: dict) -> None:
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(model_directory / "model.safetensors").items():
        if name.endswith("q_proj.weight"):
            weights = interleave_rotary_rows(weights, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weights = interleave_rotary_rows(weights, config["num_key_value_heads"])
        # llama.cpp requires 32-bit normalization weights.
        data_type = np.float32 if weights.ndim == 1 else np.float16
        writer.add_tensor(name_map.get_name(name, try_suffixes=[".weight"]), weights.astype(data_type))


def convert_model(output_path: Path) -> None:
    model_directory = Path(snapshot_download(REPOSITORY, allow_patterns=FILE_NAMES))
    config = json.loads((model_directory / "config.json").read_bytes())
    # .ci/llama reuses output_path if it exists, so an interrupted conversion must not create it.
    temporary_path = output_path.with_suffix(".partial")
    writer = gguf.GGUFWriter(temporary_path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, model_directory)
    add_tensors(writer, model_directory, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    temporary_path.replace(output_path)


if __name__ == "__main__":
    convert_model(Path(sys.argv[1]))
