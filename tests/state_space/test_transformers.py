"""`accelerate` on whole models of transformers, with random weights, against the same models without it."""

import copy
import pickle

import pytest
import torch
import transformers

import tilestep.torch as tt
from tilestep.torch.state_space import operators

COMMON = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": None}
CONFIGURATIONS = {
    "MambaMixer": lambda: transformers.MambaConfig(state_size=4, initializer_range=0.5, **COMMON),
    "Mamba2Mixer": lambda: transformers.Mamba2Config(
        state_size=6, num_heads=4, head_dim=8, n_groups=2, chunk_size=4, initializer_range=0.5, **COMMON
    ),
    "Qwen3_5GatedDeltaNet": lambda: transformers.Qwen3_5TextConfig(
        layer_types=["linear_attention", "full_attention"],
        intermediate_size=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=6,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        initializer_range=0.5,
        **COMMON,
    ),
}
TOKENS = torch.randint(1, 50, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(9) >= torch.tensor([[0], [3]])


def pair(kind):
    torch.manual_seed(0)
    original = transformers.AutoModelForCausalLM.from_config(CONFIGURATIONS[kind]()).eval()
    return original, tt.accelerate(copy.deepcopy(original))


@pytest.fixture
def calls(monkeypatch):
    """The names of the operators that run natively."""
    names, fused = [], operators._FUSED
    monkeypatch.setattr(operators, "_FUSED", lambda given, name, *rest: names.append(name) or fused(given, name, *rest))
    return names


@pytest.mark.parametrize("kind", CONFIGURATIONS)
def test_generate_on_a_padded_batch(kind, calls):
    def generated(model):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(TOKENS, attention_mask=MASK.long(), max_new_tokens=3, **options)
        return result.sequences, result.logits

    original, ours = pair(kind)
    expected = generated(original)
    assert not calls
    torch.testing.assert_close(generated(ours), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2 * 3 * len(tt.report(ours)) > 0


@pytest.mark.parametrize("kind", CONFIGURATIONS)
def test_training(kind, calls):
    def gradients(model):
        loss = model.train()(TOKENS, attention_mask=MASK.long(), labels=TOKENS).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    original, ours = pair(kind)
    torch.testing.assert_close(gradients(ours), gradients(original), rtol=1e-3, atol=1e-4)
    assert len(calls) == 2 * len(tt.report(ours))


def test_report_and_copies():
    original, ours = pair("Mamba2Mixer")
    assert [str(entry) for entry in tt.report(ours)] == [
        f"Mamba2Mixer backbone.layers.{number}.mixer: taken: it runs on tilestep" for number in range(2)
    ]
    assert [entry.reason for entry in tt.report(original)] == ["accelerate was not called on it"] * 2
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert [entry.taken for entry in tt.report(other)] == [True, True]
    assert ours.state_dict().keys() == original.state_dict().keys()


def test_torch_compile_gets_the_library_s_own_code():
    original, ours = (model.backbone.layers[0].mixer for model in pair("Mamba2Mixer"))
    x = torch.randn(1, 4, 16)
    torch.testing.assert_close(torch.compile(ours, backend="eager", fullgraph=True)(x), original(x))


def test_packed_sequences_get_the_library_s_own_error():
    _, ours = pair("Mamba2Mixer")
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        ours.backbone.layers[0].mixer(torch.zeros(1, 4, 16), seq_idx=torch.tensor([[0, 0, 1, 1]]))
