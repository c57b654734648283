"""The floor and the warm-up, stable, decay schedule, against transformers' schedules."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetune.engine.lr_schedule import LRSchedule
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from support.reference import scheduler_of

SHAPES = [dict(lr_scheduler=name) for name in ("cosine", "linear", "constant")]
SHAPES += [dict(lr_scheduler="wsd", decay_shape=shape) for shape in ("cosine", "linear", "1-sqrt")]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: " ".join(shape.values()))
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 5), st.integers(1, 5), st.integers(0, 9), st.sampled_from([0.0, 0.02, 0.29]))
def test_rates_equal_transformers(shape, warmup, stable, decay, floor):
    total, more = warmup + stable + decay, dict(decay_steps=decay) if "decay_shape" in shape else {}
    config = config_from(learning_rate=0.3, min_learning_rate=floor, warmup_steps=warmup, **shape, **more)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.3)
    ours, theirs = LRSchedule.of(config, total), scheduler_of(config, optimizer, total)
    for step in range(total):
        assert ours.rate(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(("proportion", "steps"), [(None, 10), (0.07, 7), (0.071, 8), (0.0, 0), (1.0, 95)])
def test_a_share_of_the_steps_decays_but_not_the_warm_up(proportion, steps):
    def schedule(**length):
        return LRSchedule.of(config_from(lr_scheduler="wsd", warmup_steps=5, **length), 100)

    assert schedule(decay_proportion=proportion) == schedule(decay_steps=steps)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(decay_steps=1, decay_proportion=0.1), "not both"),
        (dict(decay_steps=9, warmup_steps=2), "has 8 steps after its warm-up"),
        (dict(decay_steps=0, lr_scheduler="cosine"), "decay_steps needs lr_scheduler=wsd"),
        (dict(decay_shape="linear", lr_scheduler="linear"), "decay_shape needs lr_scheduler=wsd"),
        (dict(min_learning_rate=0.1), "It is a rate, and not a share"),
    ],
)
def test_refused(changes, words):
    with pytest.raises(UserError, match=words):
        LRSchedule.of(config_from(**dict(lr_scheduler="wsd") | changes), 10)
