"""Calls as a program for release 8e8f9a8 makes them, where today's function has other arguments or no caller."""

import importlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from support import storing
from support.ranks import run, train
from support.reference import assert_same_update, load_model, mean_loss, train_plainly


def released(path):
    module, name = path.split(":")
    return getattr(importlib.import_module(f"pipetune.{module}"), name)


def test_a_grid_by_its_fields():
    grid = released("engine.layout:Grid")(3, 2, True, 12, 1, micro_batches=6)
    assert (grid.schedule, grid.folded, grid.split, grid.micro_batches, grid.rank_of(1, 1)) == ("dualpipev", 1, 0, 6, 3)
    other = replace(grid, whole_pipelines=True, split=True)
    assert (other.schedule, other.global_batch_size, other.rank_of(1, 1)) == ("zero_bubble", 12, 4)
    layout = released("engine.layout:Layout")(grid, chunks=[1] * 6, costs=None)
    assert layout.chunks == [1] * 6 and layout.pieces[2] == range(2, 3)


def test_the_schedule_without_a_forecast(untied):
    def is_folded(hosts, **changes):
        config = released("general_util.config_loading:config_from")(model_name_or_path=untied, **changes)
        return released("engine.layout:plan_grid")(
            config, released("checkpoint.locate:open_model")(config), hosts
        ).folded

    assert is_folded(["a"] * 2)
    assert not (is_folded(["a"]) or is_folded(["a"] * 2, global_batch_size=3) or is_folded(["a"] * 4))


def test_costs_of_equal_blocks():
    costs = released("models.partition:Costs")(10, 7, 4, matrix_share=0.75, frozen_share=0.5)
    assert (costs.block, costs.blocks, costs.forward, costs.frozen_share) == (10, 4, 4, 0.5)
    assert costs.of_passes(1, False) == (4, 5, 1) and costs.of_layers([0, 1, 5]) == 17
    assert replace(costs, block=20).of_passes(1, False) == (8, 10, 2)
    assert released("models.partition:straight_partition")(released("models.partition:Costs")(10, 20, 4), 2) == [4, 2]


def test_old_keywords_and_members():
    work = released("engine.timetable:Work")("forward", piece=1, batch=2)
    assert work._replace(piece=3).piece == 3
    assert released("engine.timetable:Route")(2, folded=True).before(work=work) == ("forward", 0, 2)


def test_patching_an_old_name_reaches_the_code_and_is_undone():
    from pipetune.models import chunked_head

    original, name = chunked_head.LOGITS_PER_CHUNK, "pipetune.models.loss.LOGITS_PER_CHUNK"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(name, 1)
        assert chunked_head.LOGITS_PER_CHUNK == 1
    with mock.patch(name, 2):
        assert chunked_head.LOGITS_PER_CHUNK == 2
    assert chunked_head.LOGITS_PER_CHUNK is original


def test_an_old_module_runs_as_a_script():
    assert "usage" in subprocess.check_output([sys.executable, "-m", "pipetune.launch.cli", "--help"], text=True)


def test_pairs_with_the_reference_in_a_field():
    labels, positions, reference = torch.tensor([-100, 1, -100, 2, 3]), torch.tensor([0, 1, 0, 1, 2]), torch.zeros(1, 2)
    batch = released("data.loader:MicroBatch")(labels, positions, labels, 5, 3, [0], reference)
    assert batch.reference is reference and replace(batch, reference=2 + reference).reference.tolist() == [[2, 2]]
    targets = released("models.loss:Targets").of(labels, positions, reference.double())
    assert targets.sequences.tolist() == [0, 1, 1]
    uniform = torch.zeros(5, 3), torch.zeros(4, 3)
    scores = released("models.preference:PreferenceLoss")(0.1).log_probabilities(uniform, targets)
    torch.testing.assert_close(scores.exp(), torch.tensor([[1 / 4, 1 / 16]], dtype=torch.float64))


def test_linear_layers_converted_in_place(monkeypatch):
    monkeypatch.setattr("pipetune.models.kernels.cpu._amd_with_onednn", torch.backends.mkldnn.is_available)
    layers, inputs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)), torch.randn(5, 3)
    expected = torch.autograd.grad(layers(inputs).sum(), layers[0].weight)[0]
    released("models.products:speed_up_linears")(layers)
    total = torch.zeros(4, 3)
    gradients = released("models.gradients:WeightGradients")([layers[0].weight], sum_of=lambda weight: total)
    released("models.gradients:redirect_gradients")(layers, gradients, may_wait=True)
    with gradients.collecting(), gradients.holding() as jobs:
        layers(inputs).sum().backward()
    jobs.pop()()
    torch.testing.assert_close(total, expected)
    released("models.lora:add_lora")(layers[1], SimpleNamespace(rank=2, dropout=0.0, scale=1.0))
    assert isinstance(layers[1], released("models.lora:LoraLinear")) and layers[1].lora_B.weight.shape == (2, 2)


def with_own_specs(specs):
    """get_layers: one spec passes the given `fill` on, and one wraps it."""
    kind, (first, second) = released("models.specs:ModelLayerSpec"), specs[1:3]
    specs[1] = kind(1, first.fill, first.typename, *first.module_args)
    specs[2] = kind(2, lambda module: second.fill(module), second.typename, *second.module_args)
    return specs


def train_by_hand(config, world, console):
    """The released `trainer_pipe.train`, and then every released way to score the model."""
    source = released("checkpoint.locate:open_model")(config)
    with released("checkpoint.archive:Archive")(config, world, console) as archive:
        plan = released("engine.planning:plan_run")(config, {}, source, archive=archive, world=world)
        with released("engine.reporting:Reporter")(config, plan, archive.folder, console) as reporter:
            engine = released("engine.builder:build_engine")(config, source, plan=plan, world=world, console=console)
            archive.begin(plan.saved)
            reporter.begin()
            callbacks = released("engine.callbacks:Callbacks")(config)
            gauges = released("engine.gauges:Gauges")(config, source, plan, world)
            released("engine.loop:Loop")(config, plan, engine, archive, reporter, callbacks, gauges=gauges).run()
        archive.save_final(plan.state.step, engine.stage_state.final_files())
        archive.finish()
    feed, position, total = plan.evaluation, released("data.loader:Position")(), 0.0
    while position.epoch == 0:
        total += engine.summed_loss(feed.step(position).batches)  # by DeepSpeed's eval_batch
        position = feed.after(position)
    start, _ = released("engine.loading:load_stage")(config, source, plan.layout, world, True)
    losses = {
        "eval_batch": world.channel.sum([total])[0] / feed.terms,
        "evaluate": released("engine.evaluation:evaluate")(engine, feed, world),
        "start": released("engine.evaluation:evaluate")(SimpleNamespace(module=start), feed, world),
    }
    if world.rank == 0:
        Path(config.output_dir, "losses.json").write_text(json.dumps(losses))


@pytest.mark.parametrize(("ranks", "schedule"), [(3, "1f1b"), (2, "zero_bubble")])
def test_a_script_that_builds_its_own_loop(ranks, schedule, settings, token_file):
    hook = {"_target_": f"{__name__}.with_own_specs"}
    result = train(
        ranks, train_by_hand, **settings, eval_file=token_file, schedule=schedule, get_layers=hook
    ).succeeded()
    assert_same_update(result.output_dir / "final", train_plainly(settings))
    examples = [json.loads(line) for line in token_file.read_text().splitlines()]
    folders = result.output_dir / "final", settings["model_name_or_path"]
    trained, start = (mean_loss(load_model(folder), examples).item() for folder in folders)
    expected = {"eval_batch": trained, "evaluate": trained, "start": start}
    assert json.loads((result.output_dir / "losses.json").read_text()) == pytest.approx(expected, rel=1e-5)


def _look_for_the_final_model(config, world, console):
    from pipetune.checkpoint.archive import Archive

    with Archive(config, world, console) as archive:
        assert archive.has_final(next(archive.candidates()))
        archive.save_final(2, [("notes.txt", b"Only a run that has begun can save.")])


def test_an_archive_that_has_its_final_model_has_begun(tmp_path):
    run(1, storing.pretend, output_dir=tmp_path, max_steps=2).succeeded()
    run(1, _look_for_the_final_model, output_dir=tmp_path).succeeded()
    assert (tmp_path / "final/notes.txt").exists()
