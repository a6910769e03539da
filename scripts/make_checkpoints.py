#!/usr/bin/env python3
"""Write tests/data/checkpoints: a tiny safetensors checkpoint of each architecture, with the logits of transformers.

Between them the folders have the forms that published checkpoints have. The logits come from loading the finished
folder. Needs torch and transformers 5.17.
"""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from golden import tokenizer
from golden.models import ARCHITECTURES, Architecture, logits_without_ties, random_tokens

FOLDER = Path(__file__).resolve().parent.parent / "tests/data/checkpoints"
NUM_TOKENS = 24

Tensors = dict[str, torch.Tensor]

SMALLER: dict[str, Any] = {
    "hidden_size": 32,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "llama": {"num_attention_heads": 4, "num_key_value_heads": 2},
    # Over ten pieces, so that their order as numbers is not their order as names.
    "qwen3moe": {"num_experts": 11, "num_hidden_layers": 1},
    "qwen4exp": {"hidden_size": 64, "hc_count": 2, "indexer_head_dim": 64, "indexer_budget": 8, "ple_embed_dim": 64}
    | {"heads_per_ngram": 1, "split_ngram_parts": 16, "num_hidden_layers": 2, "ple_layer_ids": [1]}
    | {"layer_types": ["linear_attention", "full_attention"]},
}


def random_like(name: str, shape: torch.Size) -> torch.Tensor:
    if len(shape) > 1:
        return torch.randn(shape) * (1 if "embed" in name else 1 / math.sqrt(shape[-1]))
    return torch.rand(shape) + (-2 if "A_log" in name else 0.25)


def draft_layer(tensors: Tensors, width: int, streams: int) -> Tensors:
    """An MTP layer shaped like layer 1, which is an attention layer."""
    shapes = {
        name.replace("layers.1.", "layers.0.").removeprefix("model."): tensor.shape
        for name, tensor in tensors.items()
        if name.startswith(("model.layers.1.", "model.norm.", "model.hyper_connection_mixer."))
    }
    inputs = (
        {"fc_embedding": (width, width), "fc_hidden": (width, width)} if streams > 1 else {"fc": (width, 2 * width)}
    )
    norms = {"pre_fc_norm_embedding": (width,), "pre_fc_norm_hidden": (streams * width,)}
    shapes |= {f"{name}.weight": torch.Size(shape) for name, shape in (inputs | norms).items()}
    return {f"mtp.{name}": random_like(name, shape).bfloat16() for name, shape in shapes.items()}


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_shards(folder: Path, tensors: Tensors) -> None:
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})


def write_weights(architecture: Architecture, folder: Path) -> None:
    smaller = {key: value for key, value in SMALLER.items() if key in architecture.settings or key == "hidden_size"}
    if architecture.is_hybrid:
        smaller |= {key: value for key, value in SMALLER.items() if key.startswith("linear_")}
    model = architecture.build(**(smaller | OWN_SETTINGS.get(architecture.name, {})))
    for name, parameter in model.named_parameters():
        parameter.data = random_like(name, parameter.shape)
    model.to(torch.float16 if architecture.name == "qwen3" else torch.bfloat16)
    # The original format has a tensor for each expert, and the n-gram table in pieces.
    model.save_pretrained(folder, save_original_format=architecture.name != "qwen35moe")
    single_file = folder / "model.safetensors"
    tensors = {name.replace(".language_model", ""): value for name, value in load_file(single_file).items()}
    config = json.loads((folder / "config.json").read_text())

    if architecture.name == "llama":  # As transformers 4 wrote it, and with a head that repeats the embedding.
        config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if architecture.name in ("qwen35", "qwen4exp"):  # With an MTP layer and a trace of a vision tower.
        tensors |= draft_layer(tensors, config["hidden_size"], config.get("hc_count", 1))
        tensors = {name.replace("model.", "model.language_model.", 1): value for name, value in tensors.items()}
        tensors["model.visual.patch_embed.proj.bias"] = torch.zeros(4)
        outer = {"architectures": config.pop("architectures"), "text_config": config}
        config = outer | {"model_type": config["model_type"].removesuffix("_text")}
    write_json(folder / "config.json", config)
    single_file.unlink()
    if architecture.name == "qwen3moe":
        write_shards(folder, tensors)
    else:
        save_file(tensors, single_file)


def write_tokenizer(architecture: Architecture, folder: Path) -> None:
    tokenizer.make_tokenizer(architecture.pre_tokenizer).save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"eos_token": "<|im_end|>"}
    if architecture.is_hybrid:
        (folder / "chat_template.jinja").write_text(tokenizer.CHAT_TEMPLATE)
    else:
        settings["chat_template"] = tokenizer.CHAT_TEMPLATE
    write_json(folder / "tokenizer_config.json", settings)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}
    write_json(
        folder / "generation_config.json", sampling | {"eos_token_id": [tokenizer.END_OF_TURN, tokenizer.END_OF_TEXT]}
    )


def main() -> None:
    for seed, architecture in enumerate(ARCHITECTURES):
        torch.manual_seed(seed)
        folder = FOLDER / architecture.name
        shutil.rmtree(folder, ignore_errors=True)
        write_weights(architecture, folder)
        write_tokenizer(architecture, folder)

        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"], report
        rng = np.random.default_rng(seed)
        logits = None
        while logits is None:
            tokens = random_tokens(rng, NUM_TOKENS, model.config.vocab_size)
            logits = logits_without_ties(model, tokens)
        (FOLDER / f"{architecture.name}.tokens").write_text(" ".join(map(str, tokens)) + "\n")
        np.save(FOLDER / f"{architecture.name}.logits.npy", logits)


if __name__ == "__main__":
    main()
