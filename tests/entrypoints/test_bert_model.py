"""BERT's loss and schedule. Transformers is imported inside the tests, so that collecting them stays quick."""

import pytest

from language.shards import Example
from language.sizes import SIZES

EXAMPLES = [
    Example([1, 3, 2, 7, 2], [0, 0, 0, 1, 1], [1], [9], 1),
    Example([1, 5, 3, 2, 3, 3, 8, 8, 8, 2], [0, 0, 0, 0, 1, 1, 1, 1, 1, 1], [2, 4, 5], [6, 0, 4], 0),
]


@pytest.fixture
def model():
    from language.model import build_bert

    return build_bert(SIZES["tiny"] | {"vocab_size": 10, "initializer_range": 0.2}).eval()


def test_loss_and_gradients_equal_those_of_the_stock_model_with_logits_everywhere(model):
    import torch
    from transformers import BertForPreTraining

    from language.model import collate, pretraining_loss

    batch = collate(EXAMPLES)
    logits = model(batch)
    assert logits[0].shape == (4, 16)  # four masked tokens; the vocabulary padded to a multiple of 8
    ours = pretraining_loss(logits, batch)

    stock = BertForPreTraining(model.config).eval()
    stock.load_state_dict(model.state_dict())
    tokens = torch.tensor([EXAMPLES[0].input_ids + [0] * 5, EXAMPLES[1].input_ids])
    segments = torch.tensor([EXAMPLES[0].segment_ids + [0] * 5, EXAMPLES[1].segment_ids])
    labels = torch.full((2, 10), -100)
    labels[[0, 1, 1, 1], [1, 2, 4, 5]] = torch.tensor([9, 6, 0, 4])
    theirs = stock(tokens, tokens > 0, segments, labels=labels, next_sentence_label=torch.tensor([1, 0])).loss

    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, list(net.parameters())) for loss, net in [(ours, model), (theirs, stock)]]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_batch_with_nothing_masked_has_a_finite_loss(model):
    from language.model import collate, pretraining_loss

    batch = collate([Example([1, 5, 2, 7, 2], [0, 0, 0, 1, 1], [], [], 1)])
    assert pretraining_loss(model(batch), batch).isfinite()


def test_a_misspelt_setting_is_found():
    from language.model import unknown_settings

    assert unknown_settings(SIZES["large"] | {"model_type": "bert", "hiden_act": "relu"}) == ["hiden_act"]


def test_the_rate_rises_then_drops_to_the_square_root_curve():
    from bert import lr_factor

    # Phase 1 warms up for 0.2843 x 7038 = 2000.9 steps.
    by_hand = {1: 0.0005, 1000: 0.4998, 2000: 0.9995, 2001: 0.846, 5279: 0.4999, 7038: 0.0}
    assert {step: round(lr_factor(step - 1, 7038, 0.2843), 4) for step in by_hand} == by_hand
    assert lr_factor(0, 4, 0.0) == pytest.approx(0.75**0.5)
