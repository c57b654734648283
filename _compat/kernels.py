"""The released classes of linear layers and embeddings, and the calls that converted a module to them in place."""

from typing import Any

import torch
from torch import Tensor, nn

from pipetune.models.attention.choice import choose_attention
from pipetune.models.attention.packed import Kernel
from pipetune.models.kernels import linear as own_linears
from pipetune.models.kernels.cpu import suits_onednn
from pipetune.models.kernels.deferred_wgrad import WeightGradients
from pipetune.models.kernels.forwards import replace_forward
from pipetune.models.kernels.linear import embedding_forward, linear_forward
from pipetune.models.lora.adapter import Adapter
from pipetune.models.lora.linear import LoraLinear


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear_forward(self, inputs)


class SplitLinear(OneDnnLinear):
    gradients: WeightGradients
    may_wait: bool

    def forward(self, inputs: Tensor) -> Tensor:
        return linear_forward(self, inputs, self.gradients, self.may_wait)


class DirectEmbedding(nn.Embedding):
    gradients: WeightGradients

    def forward(self, input: Tensor) -> Tensor:
        return embedding_forward(self, input, self.gradients)


def redirect_gradients(module: nn.Module, gradients: WeightGradients, may_wait: bool) -> None:
    own_linears.redirect_gradients(module, gradients, may_wait)
    for child in module.modules():
        if type(child) is OneDnnLinear:
            replace_forward(child, linear_forward, gradients=gradients, may_defer=may_wait)


def speed_up_linears(module: nn.Module) -> None:
    for child in module.modules():
        if type(child) is nn.Linear and suits_onednn(child.weight):
            child.__class__ = OneDnnLinear


def add_lora(linear: Any, adapter: Adapter) -> None:
    linear.__class__ = LoraLinear
    linear.add_update(adapter)


def choose_kernel(setting: str, model_config: Any, device: torch.device, dtype: torch.dtype) -> Kernel:
    return choose_attention(setting, model_config, device, dtype)[0]


TEXT_PART = (
    " To train its text part, save that with the tokenizer: "
    "AutoModelForCausalLM.from_pretrained(MODEL).model.language_model.save_pretrained(FOLDER)"
)
