"""Trained models from the Hugging Face hub, against ONNX Runtime."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import burnish
from helpers import ROOT, assert_close, normal, onnxruntime_session, reference, relative_error

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]
TOLERANCE = 1e-4
MINILM_SAMPLE = [(1, 1), (1, 2), (16, 1), (2, 7), (16, 33), (5, 64), (1, 128), (3, 129), (1, 511), (2, 512)]
MINILM_SWEEP = [(1 + length % 16, length) for length in range(1, 513)]
MINILM_SWEEP += [(batch, length) for batch in range(1, 17) for length in (1, 2, 63, 128, 512)]


def tokens(batch, length):
    """Random words, in sentences of random lengths."""
    rng = np.random.default_rng([batch, length])
    lengths = rng.integers(1, length + 1, (batch, 1))
    lengths[0] = length
    mask = (np.arange(length) < lengths).astype(np.int64)
    return {"input_ids": rng.integers(1000, 30000, (batch, length)), "attention_mask": mask}


def test_minilm_from_one_engine(device, request):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    engine = burnish.build(path, device=device, shapes=dict.fromkeys(names, "1..1..16x1..128..512"))
    session, errors = onnxruntime_session(path), {}
    for size in MINILM_SWEEP if request.config.getoption("--sweep") else MINILM_SAMPLE:
        feeds = tokens(*size)
        feeds["token_type_ids"] = feeds["input_ids"] % 2
        errors[size] = relative_error(engine.run(feeds)["last_hidden_state"], session.run(None, feeds)[0])
    worst = max(errors, key=errors.get)
    print(f"{len(errors)} sizes; the largest error is {errors[worst]:.2g}, at {worst}")
    assert errors[worst] <= TOLERANCE
    assert len(engine.describe()["plans"]) == 1


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits


def check_export(model, calls, varying, device, path):
    names, example = list(calls[0]), tuple(map(torch.from_numpy, calls[0].values()))
    options = {"input_names": names, "output_names": ["logits"], "dynamic_axes": dict.fromkeys(names, varying)}
    torch.onnx.export(Logits(model, names).eval(), example, path, dynamo=False, opset_version=17, **options)
    engine = burnish.build(path, device=device)
    for feeds in calls:
        assert_close(engine.run(feeds), reference(path, feeds), TOLERANCE)
    path.unlink()


def test_resnet50(device, tmp_path):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    calls = [{"pixel_values": normal(batch, 3, 224, 224)} for batch in (2, 1)]
    check_export(model, calls, {0: "batch"}, device, tmp_path / "resnet.onnx")


def test_gpt2(device, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_cache=False)
    check_export(model, [tokens(2, 19), tokens(1, 1)], {0: "batch", 1: "length"}, device, tmp_path / "gpt2.onnx")


def test_the_demo_ranks_the_related_sentences_first():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "rank_sentences.py"], text=True)
    ranking = re.findall(r"^ +-?\d\.\d+  (\w+)", printed, re.MULTILINE)
    assert len(ranking) == 5 and set(ranking[:2]) == {"Fusing", "Half"}
    assert re.search(r"latency.* \d+\.\d+ ms", printed)
