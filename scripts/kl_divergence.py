#!/usr/bin/env python3
"""Mean KL divergence of logits from those of transformers in float32, in nats per token.

Each file is a float32 .npy of [tokens, vocabulary], as `basalt logits` writes. Later files are also compared with the
first, position by position. The standard errors come from the means of runs of 64 tokens, since neighbours correlate.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

RUN_LENGTH = 64


def reference_logits(checkpoint: str, tokens: list[int]) -> NDArray[np.float32]:
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return np.asarray(model(torch.tensor([tokens]), use_cache=False).logits[0], np.float32)


def divergences(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """One for each position."""
    runs = []
    for start in range(0, len(reference), RUN_LENGTH):
        p, q = (torch.tensor(x[start : start + RUN_LENGTH]).double().log_softmax(-1) for x in (reference, logits))
        runs.append((p.exp() * (p - q)).sum(-1).numpy())
    return np.concatenate(runs)


def mean_and_error(values: NDArray[np.float64]) -> str:
    means = [run.mean() for run in np.array_split(values, max(len(values) // RUN_LENGTH, 2))]
    return f"{values.mean():+.6f} ± {np.std(means, ddof=1) / math.sqrt(len(means)):.6f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder or a repository that transformers loads")
    parser.add_argument("tokens", type=Path, help="token ids, separated by whitespace")
    parser.add_argument("logits", type=Path, nargs="+")
    args = parser.parse_args()

    reference = reference_logits(args.checkpoint, [int(word) for word in args.tokens.read_text("utf-8-sig").split()])
    baseline = None
    for path in args.logits:
        logits = np.load(path, mmap_mode="r")
        if logits.shape != reference.shape:
            parser.error(f"{path} has the shape {logits.shape}, not {reference.shape}")
        values = divergences(reference, logits)
        difference = "" if baseline is None else f"  minus the first {mean_and_error(values - baseline)}"
        same_top = np.mean(logits.argmax(-1) == reference.argmax(-1))
        print(f"{path.name:32} KL {mean_and_error(values)}  same top token {same_top:.1%}{difference}")
        baseline = values if baseline is None else baseline


if __name__ == "__main__":
    main()
