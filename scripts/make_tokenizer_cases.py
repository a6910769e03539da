#!/usr/bin/env python3
"""Write tests/data/text/{vocabulary,tokenizer_cases,chat_cases}.json, with the ids of tokenizers and transformers.

One small vocabulary serves every pre-tokenizer. It is trained on text that is not split into words, so it has merges
across every kind of boundary, and a wrong split changes the ids. Needs tokenizers and transformers.
"""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(__file__).resolve().parent.parent / "tests/data/text"

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|user|>"]
USER_DEFINED = ["<think>", "</think>", "<tool_response>", "</tool_response>", "<think>deep", "gneiss"]
UNMERGED_WORD = "Ġobsidian"  # Only llama-bpe, which looks whole words up, can reach it.

ATOMS = [
    *("the", "The", "rock", "a", "aaa", "s", "obsidian", "gneiss", "x_y"),
    *("'s", "'S", "'t", "'re", "'VE", "'m", "'Ll", "'d", "'\u017f", "'"),
    *("1", "23", "4567", "\u00b2", "\u0663", "\u2167", "\U00011de0"),
    *(" ", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\r", "\x0b", "\x1c", "\x85", "\xa0", "\u180e", "\u3000"),
    *(".", ",", "!?", "(", "<", "|", "\x00", "\ufeff", "\u200d", "\U0001f30b"),
    *("\u00e9", "e\u0301", "\u0323", "\u0307", "\u212b", "\u0958", "\u0915\u093f", "\u1dfa", "\U00011935\U00011930"),
    *("\u7384\u6b66", "\uf900", "\u304b\u3099", "\u1112\u1161", "\u11ab", "\ud55c"),
]

TEXTS = [
    "",
    " obsidian",
    "a  1",
    "The rock's 1234567 years old, isn't it?\r\n\r\n  Yes.  \n",
    "<|im_start|>user\nhi<|im_end|><think>deep<think>dee</think><|im_end|<<|endoftext|>",
    "<|im_end|>\u0338 >\u0338",
    "q\u0307\u0323 d\u0307\u0323 \u0301 e\u1dfa\u0301 \u1dfa\u0323\u0307",
    "a" * 301,
    " " * 300 + "x",
]

TOOLS = [{"name": "caf\u00e9", "parameters": {"z": 1.5, "a": [True, None], "note": 'say "hi"\n'}}]
QUESTION = {"role": "user", "content": "\n\nThe rock's e\u0301 \u7384\u6b66?  "}
CHATS: list[dict[str, Any]] = [
    {"messages": [QUESTION]},
    {"messages": [QUESTION], "variables": {"enable_thinking": False}},
    {"messages": [{"role": "system", "content": " Be brief.\n"}, QUESTION], "tools": TOOLS},
    {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "the rock</think>\n\nThe gneiss."},
            {"role": "user", "content": "\u0301 and 23?"},
            {"role": "assistant", "content": "", "reasoning_content": " a rock "},
            {"role": "tool", "content": "4567"},
        ],
        "add_generation_prompt": False,
    },
]


def split_by(expression: str) -> Any:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(expression), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def pre_tokenizer(family: str) -> Any:
    """The pre-tokenizer in the tokenizer.json of that family."""
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if family == "gpt-2":
        return gpt2
    if family == "smollm":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2])
    letters = r"\p{L}\p{M}" if family == "qwen35" else r"\p{L}"
    digits = r"\p{N}{1,3}" if family == "llama-bpe" else r"\p{N}"
    return split_by(
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def make_tokenizer(family: str, tokens: list[str], merges: list[tuple[str, str]]) -> Any:
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=family == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizer(family)
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(
        [AddedToken(text, special=text in CONTROL, normalized=False) for text in CONTROL + USER_DEFINED]
    )
    return tokenizer


def random_text(rng: random.Random, num_atoms: int) -> str:
    return "".join(rng.choices(ATOMS, k=num_atoms))


def train(rng: random.Random) -> tuple[list[str], list[tuple[str, str]]]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    corpus = [random_text(rng, 2) for _ in range(20000)] + ["a" * 64, " " * 64] * 20
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text.replace("obsidian", "").replace("gneiss", "") for text in corpus], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return [*sorted(model["vocab"], key=model["vocab"].get), UNMERGED_WORD], [(a, b) for a, b in model["merges"]]


def write_lines(name: str, cases: list[dict[str, Any]]) -> None:
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    (FOLDER / name).write_text(f"[\n{lines}\n]\n")


def chat_case(tokenizer: Any, chat: dict[str, Any]) -> dict[str, Any]:
    ids = tokenizer.apply_chat_template(
        chat["messages"],
        tools=chat.get("tools"),
        chat_template=(FOLDER / "chat.jinja").read_text(),
        add_generation_prompt=chat.get("add_generation_prompt", True),
        return_dict=False,
        **chat.get("variables", {}),
    )
    return {**chat, "ids": ids}


def main() -> None:
    rng = random.Random(1)
    tokens, merges = train(rng)
    vocabulary = {
        "tokens": [*tokens, *CONTROL, *USER_DEFINED, "[PAD]"],
        "token_type": [1] * len(tokens) + [3] * len(CONTROL) + [4] * len(USER_DEFINED) + [5],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": len(tokens) + CONTROL.index("<|endoftext|>"),
        "eos_token_id": len(tokens) + CONTROL.index("<|im_end|>"),
    }
    (FOLDER / "vocabulary.json").write_text(json.dumps(vocabulary, separators=(",", ":")) + "\n")

    tokenizers = {
        name: make_tokenizer(name, tokens, merges) for name in ("qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2")
    }
    cases = [
        {"text": text, "ids": {name: tokenizer.encode(text).ids for name, tokenizer in tokenizers.items()}}
        for text in TEXTS + [random_text(rng, 40) for _ in range(50)]
    ]
    write_lines("tokenizer_cases.json", cases)

    chat_tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers["qwen35"], bos_token="<|endoftext|>", eos_token="<|im_end|>"
    )
    write_lines("chat_cases.json", [chat_case(chat_tokenizer, chat) for chat in CHATS])


if __name__ == "__main__":
    main()
