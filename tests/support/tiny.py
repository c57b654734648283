"""Tiny random LLaMAs, a tokenizer for them and pre-tokenised data."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<s>", "</s>", "<|turn|>", "<|end|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
FAMILIES = {
    "llama": {},
    "mistral": dict(sliding_window=5),
    "qwen2": dict(vocab_size=264),  # its tokenizer adds a token, for which the model would grow
    "qwen3": dict(head_dim=8),
    "gemma2": dict(head_dim=8, query_pre_attn_scalar=8, sliding_window=5, final_logit_softcapping=3.0),
    "gemma3_text": dict(head_dim=8, query_pre_attn_scalar=8, sliding_window=5),
    "phi3": dict(pad_token_id=None),
}
"""For each family, settings that make its peculiarities matter."""


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """A token for each byte, and no pad token."""
    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def save_model(folder, dtype=torch.float32, seed=0, model_type="llama", **changes):
    settings = dict(
        vocab_size=VOCAB_SIZE,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=1,
        initializer_range=0.1,
    )
    torch.manual_seed(seed)
    if wrapper := changes.pop("wrapper", None):
        text, tied = settings | changes | dict(model_type=model_type), changes.get("tie_word_embeddings", False)
        config = AutoConfig.for_model(**wrapper, text_config=text, tie_word_embeddings=tied)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes))
    stored = model.state_dict()
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            # Norms of all ones, or biases of all zeros, would hide a mix-up.
            if (tensor.dim() == 1 or name.endswith("_bias")) and name in stored:
                tensor.add_(torch.randn_like(tensor) * 0.1)
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def token_examples(count, seed=0, longest=24):
    """Examples of uneven length, each with a prompt and a reply."""
    generator = random.Random(seed)
    examples = []
    for _ in range(count):
        ids = [generator.randrange(4, VOCAB_SIZE) for _ in range(generator.randint(3, longest))]
        prompt = generator.randint(1, len(ids) - 1)
        examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return examples


def branching_examples(count, seed=0, longest=16):
    """Examples that begin with all, some or none of an earlier one, and that have targets anywhere."""
    generator, examples = random.Random(seed), []
    for _ in range(count):
        earlier = generator.choice(examples)["input_ids"] if examples and generator.random() < 0.9 else []
        ids = earlier[: generator.randint(len(earlier) // 2, len(earlier) + 2)]
        added = generator.randint(max(0, 3 - len(ids)), min(8, longest - len(ids)))
        ids = ids + [generator.randrange(4, VOCAB_SIZE) for _ in range(added)]
        prompt = generator.randint(1, len(ids) - 1)
        labels = [-100] * prompt + [token if generator.random() < 0.8 else -100 for token in ids[prompt:]]
        examples.append({"input_ids": ids, "labels": [*labels[:prompt], ids[prompt], *labels[prompt + 1 :]]})
    return examples


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
