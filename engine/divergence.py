"""Telling sound weights from those of a run that has diverged.

Weights are sound once they have given a finite loss and gradient. For a checkpoint, the next step that is not skipped
shows that, so the one before it is kept until then. The last weights get no next step, and are tried on a micro-batch.
"""

import math

from ..checkpoint.archive import Archive
from ..data.loader import Position
from ..general_util.config import Config
from ..general_util.errors import UserError
from .feed import Feed
from .pipeline import Engine
from .run_state import RunState

TRIALS = 3  # micro-batches, since one may be at fault itself
GUESSING_FACTOR = 2  # a loss this many times that of an even guess is no result of learning


def trial_loss(engine: Engine, feed: Feed) -> float | None:
    """Collective. The mean loss of the first micro-batch with a finite gradient, or None if there is none."""
    position = Position()
    for _ in range(TRIALS):
        if math.isfinite(loss := engine.try_weights(feed.step(position).batches[:1])):
            return loss
        position = feed.after(position)
    return None


def loss_warning(loss: float, config: Config, vocabulary: int) -> str | None:
    guessing = math.log(vocabulary)
    if config.objective != "sft" or config.pp_loss_fn or loss < GUESSING_FACTOR * guessing:
        return None
    return (
        f"warning: the trained model's loss on its first rows is {loss:,.1f}, where guessing gives {guessing:.1f}. "
        "The run has probably diverged: lower learning_rate, and resume from an earlier checkpoint or with resume=null."
    )


def give_up(symptom: str, state: RunState, archive: Archive) -> UserError:
    """Collective. Leaves the checkpoints with the present weights behind, and returns the error to end the job with."""
    sound = archive.go_back(before=state.weights_step)
    if not state.weights_step:
        return UserError(
            f"{symptom} No step has been applied, so the learning rate is not the cause. Use precision=bf16 or fp32, "
            "and check the model, the data and any hooks."
        )
    following = f"goes on from {sound}, the last checkpoint that gave a finite step" if sound else "starts over"
    return UserError(
        f"{symptom} The run has diverged at step {state.weights_step}. Lower learning_rate, or use precision=bf16 or "
        f"fp32. The same command then {following}; later checkpoints are kept, but left behind."
    )
