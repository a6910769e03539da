"""A small byte-level BPE tokenizer and a ChatML template."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ORDINARY_TOKENS = 288
END_OF_TEXT = ORDINARY_TOKENS
END_OF_TURN = ORDINARY_TOKENS + 2

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_CORPUS = """When lava cools slowly, it shrinks and the stone cracks into columns with five or six sides.
The columns stand at the edge of the sea, and the water washes over them in the morning and in the evening.
There is no other rock on the floor of the ocean that is as common as this one."""

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|\p{N}| ?[^\sWORD\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = {
    "qwen2": _QWEN_PATTERN.replace("LETTER", r"\p{L}").replace("WORD", r"\p{L}"),
    "qwen35": _QWEN_PATTERN.replace("LETTER", r"[\p{L}\p{M}]").replace("WORD", r"\p{L}\p{M}"),
}


def make_tokenizer(pre_tokenizer: str) -> Tokenizer:
    """`pre_tokenizer` is a name as GGUF has it."""
    tokenizer = Tokenizer(models.BPE())
    pattern = _PATTERNS.get(pre_tokenizer)
    split = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=ORDINARY_TOKENS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens(MARKUP_TOKENS)
    return tokenizer
