"""peft's adapters on the tiny models of `decoders`, and data to tune those on."""

import copy
import json
from pathlib import Path

import peft
import torch

from .decoders import reference

# Their replies differ in length, so that a mean of means is not the mean over tokens.
PAIRS = [(f"{number}+{number}?", str(2 * number) + "!" * (number * 5 % 13)) for number in range(12)]


def with_peft(name, folder, **settings):
    """Both factors are random, or half of the gradients would be zero. The adapter is saved in `folder`."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    model, generator = peft.get_peft_model(copy.deepcopy(reference(name)), config), torch.Generator().manual_seed(1)
    for param in model.parameters():
        if param.requires_grad:
            param.data.normal_(0, 0.1, generator=generator)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def loss_of(model, ids, labels, reduction="mean"):
    logits = model(input_ids=torch.as_tensor(ids)).logits
    return torch.nn.functional.cross_entropy(logits.mT, torch.as_tensor(labels), reduction=reduction)


def write_pairs(path, pairs=PAIRS):
    Path(path).write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))
    return path
