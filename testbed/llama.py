"""Installs llama.cpp's server, and a small chat model for it."""

import fcntl
import json
import shutil
import subprocess
from pathlib import Path

from base import CACHE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIRECTORY = CACHE / "llama"
SERVER = DIRECTORY / "bin/llama-server"
WEIGHTS = DIRECTORY / "model.gguf"


def install() -> bool:
    """Returns False if that takes micromamba, and there is none."""
    with open(CACHE / "llama.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not SERVER.exists():
            if not shutil.which("micromamba"):
                return False
            command = ["micromamba", "create", "-qy", "-p", str(DIRECTORY), "-c", "conda-forge"]
            subprocess.run([*command, "llama.cpp=9222=cpu*"], check=True)
        if not WEIGHTS.exists():
            convert(WEIGHTS.with_suffix(".draft"))
            WEIGHTS.with_suffix(".draft").rename(WEIGHTS)
    return True


def convert(path: Path) -> None:
    """Writes the model in llama.cpp's format, since the package has no converter."""
    import gguf
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((source / "config.json").read_text())
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if own in special else kinds.NORMAL for own in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        array = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head, where transformers rotates its two halves.
            halves = array.reshape(heads[name.split(".")[-2][0]], 2, -1, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        own = names.get_name(name, try_suffixes=[".weight"])
        assert own is not None, name
        writer.add_tensor(own, array.astype("float16") if array.ndim > 1 else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def busiest(pids: list[int]) -> int | None:
    """Of these processes, the one that is generating, if only one is."""

    def is_running(pid: int) -> bool:
        states = (
            path.read_text().rpartition(") ")[2][0]
            for path in Path(f"/proc/{pid}/task").glob("*/stat")
        )
        return Path(f"/proc/{pid}/comm").read_text().strip() == SERVER.name and "R" in states

    running = [pid for pid in pids if is_running(pid)]
    return running[0] if len(running) == 1 else None
