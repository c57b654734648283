"""The private DeepSpeed names in engine/ds_internals.py. A failure here means that a new release has moved one."""

import inspect

import pytest
from deepspeed.runtime import bf16_optimizer, engine, utils
from deepspeed.runtime.fp16 import loss_scaler
from deepspeed.runtime.pipe import dualpipev, module
from deepspeed.runtime.pipe import engine as pipe_engine
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.utils.tensor_fragment import get_full_hp_param

from pipetune.engine.backend.checkpoint_io import LOSS_SCALE_FIELDS
from pipetune.engine.backend.engine import Engine

RELINKING = ["self._hp_optimizer_states_linked", "def _lazy_init_hp_params_optimizer_state(self)"]
USED = {
    module: ["def _partition_layers(self, method", "def _set_bounds(self, start", "self.parts["],
    dualpipev: [
        "super()._partition_layers(method)",
        "_INSTRUCTION_MAP = {",
        "self.active_phase =",
        "def _train_schedule(self)",
    ],
    pipe_engine: [
        "self._INSTRUCTION_MAP[type(cmd)]",
        "schedule.ReduceTiedGrads:",
        "schedule.OptimizerStep:",
        "= self._train_schedule()",
        "def _next_batch(self)",
    ],
    engine: ["self.optimizer._global_grad_norm", "self.optimizer.overflow", "self.clip_fp32_gradients()"],
    bf16_optimizer: ["._hp_grad =", "._index_in_param_group =", "self.fp32_groups_has_gradients[", *RELINKING],
    stage_1_and_2: [
        "def get_gradient_for_reduction(self, param)",
        "self.use_grad_accum_attribute =",
        "PIPE_REPLICATED",
        *RELINKING,
    ],
    utils: ["PIPE_REPLICATED"],
    get_full_hp_param: ["._hp_mapping.get_hp_fragment(optim_state_key)"],
    loss_scaler: ["self.raise_error_at_min_scale", *(f"self.{field} =" for field in LOSS_SCALE_FIELDS)],
}


@pytest.mark.parametrize("home", USED, ids=lambda home: home.__name__)
def test_private_names_are_where_we_expect_them(home):
    source = inspect.getsource(home)
    assert [use for use in USED[home] if use not in source] == []


def test_the_mark_of_a_tied_copy():
    assert utils.PIPE_REPLICATED == "ds_pipe_replicated"


@pytest.mark.parametrize("method", ["save_checkpoint", "load_checkpoint"])
def test_checkpoint_methods_keep_deepspeeds_arguments(method):
    ours, theirs = (inspect.signature(getattr(kind, method)).parameters for kind in (Engine, engine.DeepSpeedEngine))
    assert list(ours) == list(theirs)
    assert all(ours[name].default == theirs[name].default for name in ours if name != "client_state")
