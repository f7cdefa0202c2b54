"""An ordinary script for Hugging Face's Trainer. It knows nothing of remuster, and never resumes."""

import torch
from language import CONTEXT, SYMBOLS, WIDTH, Text
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def collate(samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = torch.stack(samples)[:, :CONTEXT]
    return {"input_ids": tokens, "labels": tokens}


set_seed(0)
shape = {"n_positions": CONTEXT, "n_embd": WIDTH, "n_layer": 2, "n_head": 4}
config = GPT2Config.from_dict(
    {"vocab_size": SYMBOLS, "bos_token_id": 0, "eos_token_id": 0, **shape}
)
arguments = TrainingArguments(
    "output",
    max_steps=300,
    logging_steps=50,
    learning_rate=3e-3,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)
model = GPT2LMHeadModel(config)
Trainer(model, arguments, collate, train_dataset=Text()).train()
