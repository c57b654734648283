"""`convert --format deepspeed`, read by a pipeline that has nothing of pipetune in it."""

from functools import partial

import deepspeed
import pytest
import torch
from deepspeed.pipe import LayerSpec, PipelineModule
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

from pipetune.checkpoint.conversion import convert
from support import ranks, stored

IDS = torch.arange(4, 24)[None]


class Block(LlamaDecoderLayer):
    def forward(self, hidden):
        rotary = LlamaRotaryEmbedding(self.self_attn.config)(hidden, torch.arange(hidden.shape[1])[None])
        return super().forward(hidden, position_embeddings=rotary)


def load_and_predict(folder, result, config, world, console):
    llama = LlamaConfig.from_pretrained(folder, attn_implementation="sdpa")
    layers = [
        LayerSpec(torch.nn.Embedding, llama.vocab_size, llama.hidden_size),
        *(LayerSpec(Block, llama, index) for index in range(llama.num_hidden_layers)),
        LayerSpec(LlamaRMSNorm, llama.hidden_size, llama.rms_norm_eps),
        LayerSpec(torch.nn.Linear, llama.hidden_size, llama.vocab_size, bias=False),
    ]
    module = PipelineModule(layers, num_stages=2, partition_method="uniform", loss_fn=lambda logits, _: logits.sum())
    engine, *_ = deepspeed.initialize(
        model=module,
        optimizer=torch.optim.SGD(module.parameters(), lr=0.1),
        config={"train_micro_batch_size_per_gpu": 1},
    )
    assert type(engine) is deepspeed.PipelineEngine
    assert engine.load_checkpoint(str(folder), load_module_only=True)[0]
    _, logits = engine.eval_batch(iter([(IDS, IDS)]), return_logits=True)
    if engine.is_last_stage():
        torch.save(logits, result)


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_a_stock_engine_loads_the_layer_files_and_gives_the_models_logits(kind, request, tmp_path):
    model = request.getfixturevalue(kind)
    convert(model, tmp_path / "layers", format="deepspeed")
    ranks.train(2, partial(load_and_predict, tmp_path / "layers", tmp_path / "logits"), output_dir=tmp_path / "run")
    torch.testing.assert_close(torch.load(tmp_path / "logits"), stored.load(model)(IDS).logits)
