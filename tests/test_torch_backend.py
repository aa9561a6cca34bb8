"""torch.compile(backend="burnish")"""

import copy
import importlib.metadata
import logging

import pytest
import torch
import transformers
from torch import nn

import burnish
import cases
import workloads
from burnish.torch.backend import backend
from helpers import relative_error
from torch_helpers import Mixed, assert_same, check, on, randn, small_cnn

FULL = {"require_full_compilation": True, "optimization_level": 0}


@pytest.fixture(autouse=True)
def fresh_dynamo(caplog):
    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "burnish"):
        yield


def compiled(model, options=FULL, **settings):
    return torch.compile(model, backend=backend, options=options, **settings)


def test_the_entry_point_finds_the_backend(caplog):
    if not list(importlib.metadata.distributions(name="burnish")):
        pytest.skip("Burnish is not installed, so it has no entry point")
    model = small_cnn("cpu")
    check(torch.compile(model, backend="burnish", options={"min_block_size": 1}), model, randn(2, 3, 6, 6))
    assert "built an engine" in caplog.text


@pytest.mark.parametrize("make", cases.TORCH_CASES)
def test_cases_that_compilers_get_wrong(make, device):
    ours, theirs = make(), make()
    module, eager = ours["module"].to(device), theirs["module"].to(device)
    fast = compiled(module, {**FULL, "precision": ours["precision"]})
    for args, kwargs in on(device, ours["calls"]):
        check(fast, eager, *args, **kwargs, tolerance=2e-3 if ours["precision"] == "fp16" else 1e-5)
        assert_same(dict(module.named_buffers()), dict(eager.named_buffers()))


def test_a_transformer_with_sizes_that_vary(device, caplog):
    config = transformers.BertConfig(hidden_size=48, num_hidden_layers=1, intermediate_size=64)
    model, inputs = workloads.text(transformers.BertModel(config), 4, 16)
    fast = compiled(model.to(device), dynamic=True)
    for batch, length in [(4, 16), (2, 11), (3, 13)]:
        check(fast, model, *(x[-batch:, -length:].to(device, copy=True).contiguous() for x in inputs))
    assert caplog.text.count("built an engine") == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer_layers(norm_first, device):
    torch.manual_seed(0)
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True, norm_first=norm_first)
    layer, x = layer.eval().to(device), randn(3, 5, 16, device=device)
    padding, causal = on(device, (torch.arange(5) >= torch.tensor([[5], [2], [4]]), torch.ones(5, 5).triu(1).bool()))

    def function(x):
        return layer(x), layer(x, src_key_padding_mask=padding), layer(x, causal), layer.self_attn(x, x, x)

    check(compiled(function), function, x, tolerance=1e-4)


def test_graph_breaks_numbers_and_parts_left_in_pytorch(device, caplog):
    model = Mixed(device)

    def function(x, steps, gain):
        y = model(x).T
        if y.sum() > 0:
            y = y * gain
        return (y + steps).T.view(-1)

    fast = burnish.compile(function, ir="torch_compile", min_block_size=1)
    for rows, steps, gain in [(3, 2, 0.5), (5, -4, 1.5), (6, 7, -2.5), (1, 0, 0.0)]:
        check(fast, function, randn(rows, 4, device=device), steps, gain)
    assert "stay in PyTorch" in caplog.text


def test_autocast(device):
    model, x = small_cnn(device), randn(8, 3, 6, 6, device=device)
    fast = compiled(model)
    with torch.no_grad():
        with torch.autocast(device):
            ours, theirs = fast(x), model(x)
        exact = model(x).cpu()
    assert ours.dtype == theirs.dtype != torch.float32
    assert relative_error(ours.float().cpu(), exact) <= 2 * relative_error(theirs.float().cpu(), exact)
    check(fast, model, x)


def merge_adapter(model, other):
    model[3].weight.data += 0.1 * other[3].weight


def replace_storage(model, other):
    model[0][0].weight.data = other[0][0].weight.detach().clone()


CHANGES = {
    "load_state_dict": lambda model, other: model.load_state_dict(other.state_dict()),
    "assign": lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
    "write through .data": merge_adapter,
    "new .data": replace_storage,
    "a buffer": lambda model, other: model[0][1].running_var.mul_(2),
    "one element": lambda model, other: model[3].weight.data[2].__setitem__(1, 50),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_cause_a_refit(change, device, caplog):
    model, x = small_cnn(device), randn(2, 3, 6, 6, device=device)
    fast = compiled(model)
    for _ in range(2):
        check(fast, model, x)
    before = fast(x)
    assert "refitting" not in caplog.text
    CHANGES[change](model, small_cnn(device, seed=1))
    for _ in range(2):
        check(fast, model, x)
    assert caplog.text.count("refitting") == 1 and not torch.allclose(fast(x), before)


def test_graphs_that_share_a_weight_each_see_it_change(device):
    model = small_cnn(device)
    fast, inputs = compiled(model, dynamic=False), [randn(batch, 3, 6, 6, device=device) for batch in (1, 2)]
    for _ in range(3):
        for x in inputs:
            check(fast, model, x)
        merge_adapter(model, model)


def test_modules_of_one_class_share_a_graph_but_not_their_weights(device, caplog):
    models, x = [Mixed(device, seed) for seed in range(3)], randn(3, 4, device=device)
    fast = [compiled(model, {}) for model in models]
    for _ in range(3):
        for index, model in enumerate(models):
            check(fast[index], model, x)
    assert caplog.text.count("refitting") <= 2


def test_a_weight_that_cannot_be_watched_is_never_stale(caplog):
    model, x = nn.Linear(4, 3).eval(), randn(2, 4)
    array = model.weight.detach().numpy().copy()
    model.weight.data = torch.from_numpy(array)
    fast = compiled(model)
    for _ in range(2):
        check(fast, model, x)
        array += 1
    assert "cannot be watched" in caplog.text


def test_a_watched_model_can_still_be_copied_and_trained():
    model, x = small_cnn("cpu"), randn(2, 3, 6, 6)
    twin, fast = copy.deepcopy(model), compiled(model)
    check(fast, twin, x)
    for each in (model, twin):
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    check(fast, twin, x)
    check(copy.deepcopy(model), twin, x)


@pytest.mark.parametrize("make", [lambda: small_cnn("cpu"), lambda: nn.Conv2d(3, 2, 1), lambda: nn.Dropout()])
def test_training_mode_is_refused_by_name(make):
    with pytest.raises(Exception, match=r"training mode.*\.eval\(\)"):
        compiled(make().train())(randn(2, 3, 6, 6))


def test_it_works_without_no_grad_and_a_backward_pass_is_refused(device):
    model, x = small_cnn(device), randn(2, 3, 6, 6, device=device)
    result = compiled(model)(x)
    assert_same(result, model(x))
    with pytest.raises(burnish.UnsupportedError, match="training"):
        result.relu_().sum().backward()
    with torch.inference_mode():
        check(compiled(model), model, x)


def test_an_unknown_option_suggests_the_nearest():
    with pytest.raises(Exception, match="nearest is 'precision'"):
        compiled(torch.relu, {"precison": "fp16"})(randn(2))
