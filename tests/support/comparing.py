"""A run that also evaluates and generates, against plain transformers or peft."""

from functools import partial

import pytest

from . import ranks, tiny
from .generating import answers_of, plain_answers, uneven_prompts
from .plugins import hook
from .reference import assert_same_metrics, assert_same_update, load_model, mean_loss, train_plainly

PROMPTS, NEW_TOKENS = uneven_prompts(5, longest=9), 4


def compare(
    count, settings, tolerance=1e-5, frozen=(), load=load_model, first=None, loss=mean_loss, run=ranks.run, **options
):
    """`first` is the ranks and the settings of a job that makes the first step, and from which this one resumes."""
    held = tiny.token_examples(5, seed=1)
    answering = {
        "_target_": "support.generating.AnswerAfterEvaluation",
        "prompts": PROMPTS,
        "max_new_tokens": NEW_TOKENS,
    }
    settings = dict(max_grad_norm=0.5) | settings
    watched = settings | dict(eval_file=tiny.write_jsonl(settings["output_dir"].with_name("held.jsonl"), held))
    if first:
        run(first[0], **options, **watched | first[1], callbacks=[hook("StopAfter", step=1)]).ended_with(75)
    result = run(count, **options, **watched, callbacks=[answering]).succeeded()
    start = settings["model_name_or_path"]
    base = load.args[0] if isinstance(load, partial) else start
    reference = train_plainly(settings | dict(model_name_or_path=base), frozen, loss=loss, model=load(start))
    *steps, evaluation = result.metrics
    if loss is mean_loss:
        assert_same_metrics(steps, reference, tolerance)
    assert_same_update(result.output_dir / "final", reference, tolerance, load)
    final = load(result.output_dir / "final").eval()
    assert evaluation["eval_loss"] == pytest.approx(mean_loss(final, held).item(), rel=tolerance)
    if settings.get("precision", "fp32") == "fp32":
        assert answers_of(result.output_dir) == plain_answers(final, PROMPTS, NEW_TOKENS)
    return result, reference
