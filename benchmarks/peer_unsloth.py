"""Unsloth's LoRA in a bare loop, which spares it a trainer's overhead. gpu_acceptance.py starts it."""

from unsloth import FastLanguageModel  # isort: skip  # first, since it patches the others as they are imported

import json
import sys
from pathlib import Path

import torch
from recorder import Recorder


def main(task: dict) -> None:
    examples, rank = json.loads(Path(task["examples"]).read_text()), task["lora"]
    longest = max(len(example["input_ids"]) for example in examples)
    targets = sum(label != -100 for example in examples for label in example["labels"][1:])
    model, _ = FastLanguageModel.from_pretrained(
        task["model"], max_seq_length=longest, load_in_4bit=False, use_gradient_checkpointing=False
    )
    model = FastLanguageModel.get_peft_model(model, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=False)
    model.train()
    trained, device = [each for each in model.parameters() if each.requires_grad], model.device
    batches = [{name: torch.tensor([ids], device=device) for name, ids in example.items()} for example in examples]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True)
    recorder = Recorder(task["stem"])
    for _ in range(task["steps"]):
        total = torch.zeros((), device=device)
        for batch in batches:
            with torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32):
                loss = model(**batch, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        recorder.record(loss=float(total), grad_norm=float(norm))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
