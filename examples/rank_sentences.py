"""Ranks sentences against a query with MiniLM. One engine serves every batch size and length."""

import statistics
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import burnish

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The cat slept on the warm windowsill all afternoon.",
    "Fusing layers and tuning kernels speeds up deep learning inference.",
    "The soup needs more garlic and a pinch of salt.",
    "Half precision lowers a model's latency on the GPU.",
    "The night train to Vienna leaves at nine.",
]


def tokenize(tokenizer: Tokenizer, texts: list[str]) -> dict[str, np.ndarray]:
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([e.ids for e in encodings], np.int64),
        "attention_mask": np.array([e.attention_mask for e in encodings], np.int64),
        "token_type_ids": np.array([e.type_ids for e in encodings], np.int64),
    }


def embed(engine: burnish.Engine, tokens: dict[str, np.ndarray]) -> np.ndarray:
    states = engine.run(tokens)["last_hidden_state"]
    summed = (states * tokens["attention_mask"][..., None]).sum(axis=1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


def main() -> None:
    query = " ".join(sys.argv[1:]) or QUERY
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    path, tokens = hf_hub_download(MODEL, "onnx/model.onnx"), tokenize(tokenizer, [query])

    start = time.perf_counter()
    engine = burnish.build(path, shapes=dict.fromkeys(tokens, "1..1..16x1..32..512"))
    print(f"Built an engine for {MODEL} on {engine.device} in {time.perf_counter() - start:.1f} s\n")

    scores = embed(engine, tokenize(tokenizer, SENTENCES)) @ embed(engine, tokens)[0]
    print(query)
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")

    times = []
    for _ in range(200):
        start = time.perf_counter()
        engine.run(tokens)
        times.append(time.perf_counter() - start)
    print(
        f"\nMedian latency for the query's {tokens['input_ids'].size} tokens: {statistics.median(times) * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    main()
