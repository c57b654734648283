"""Offloaded activations change no bit, and leave the device."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pipetune.engine.pipeline import offload
from support.families import save_case
from support.gpus import move_tiny_tensors
from support.ranks import run
from support.reference import stored_tensors
from support.stored import assert_same_bits


class SomethingMoved:
    def on_step(self, event):
        assert event.engine.stage.offload.moved_bytes > 0


@pytest.mark.quick_cases("zero_bubble")
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        pytest.param(2, dict(schedule="zero_bubble"), id="zero_bubble"),
        pytest.param(
            2,
            dict(schedule="1f1b", activation_checkpointing=True, quantize="nf4", lora=dict(rank=2, dropout=0.1)),
            id="recomputed",
        ),
        pytest.param(2, dict(tensor_parallel=2), id="tensor"),
        pytest.param(2, dict(zero_stage=3, context_parallel=2), id="zero 3"),
        pytest.param(2, dict(expert_parallel=2, router_loss=0.1), id="experts"),
    ],
)
def test_no_bit_changes(ranks, changes, gpus, settings, tmp_path):
    settings |= changes | dict(precision="bf16", max_steps=1, global_batch_size=3, deterministic=True)
    if "expert_parallel" in changes:
        settings["model_name_or_path"] = save_case("qwen3_moe", tmp_path / "model")
    plain = gpus.train(ranks, **settings | dict(output_dir=tmp_path / "plain"))
    callbacks = [{"_target_": f"{__name__}.SomethingMoved"}]
    moved = gpus.train(ranks, prepare=move_tiny_tensors, offload_activations=True, callbacks=callbacks, **settings)
    assert_same_bits(*(stored_tensors(result.output_dir / "final") for result in (moved, plain)))


def check_a_chain(config, world, console):
    move_tiny_tensors()
    layer, mover = torch.nn.Linear(64, 64, bias=False, device=world.device), offload.Offload(world.device)
    stash, start, storages = offload.Stash(mover), torch.randn(16, 64, device=world.device, requires_grad=True), []

    def chain(hidden):
        for _ in range(6):
            hidden = layer(hidden).tanh()  # The next layer saves the result too.
            storages.append(StorageWeakRef(hidden.untyped_storage()))
        return hidden.sum()

    with stash.saving(layer):
        loss = chain(start)
    gc.collect()
    assert [storage.expired() for storage in storages] == [True] * 5 + [False], "only a window's worth may stay"
    assert mover.moved_bytes == 7 * start.nbytes, "each goes once, and the weight stays"
    mover.release()
    stash.call_back()
    assert len(stash._returning) == 1
    (found,) = torch.autograd.grad(loss, layer.weight)
    stash.close()
    assert not any(moved() for moved in stash._in_order), "nothing outlives the backward pass"
    assert torch.equal(found, torch.autograd.grad(chain(start), layer.weight)[0])


def test_saved_tensors_leave_the_device_and_come_back(gpus, settings):
    gpus.train(1, check_a_chain, **settings)


def test_a_cpu_refuses_it(settings):
    run(1, **settings, offload_activations=True).refused("offload_activations=true needs a GPU")
