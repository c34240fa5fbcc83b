"""Small models from torchvision, timm and transformers, with random weights, and a batch for each."""

import functools
import sys
from pathlib import Path

import torch
import transformers

CLASSES, WORDS = 7, 61


@functools.cache
def vision():
    """torchvision and timm, which the Makefile installs apart from the other packages."""
    sys.path.append(str(Path(sys.prefix) / "vision"))
    if not torch.version.cuda:  # PyPI's torchvision then cannot load its detection ops, and insists on these two.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import timm
    import torchvision

    return torchvision.models, timm


def images(size):
    return lambda count: {"x": torch.randn(count, 3, size, size)}


def text(count, *, padded=False, labelled=False, decoded=False):
    batch = {"input_ids": torch.randint(3, WORDS, (count, 9))}
    if padded:
        batch["attention_mask"] = (torch.arange(9) < torch.arange(9, 9 - count, -1)[:, None]).long()
    if labelled:
        batch["labels"] = batch["input_ids"].clone()
    return batch | ({"decoder_input_ids": torch.randint(3, WORDS, (count, 5))} if decoded else {})


def from_torchvision(make, size=32):
    return lambda: make(vision()[0]), images(size)


def from_timm(name, size=32, **settings):
    return lambda: vision()[1].create_model(name, num_classes=CLASSES, **settings), images(size)


def from_transformers(name, batch, **settings):
    def make():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings))

    return make, batch


class Tagger(torch.nn.Module):
    """PyTorch's own recurrent layers, between an embedding and a linear layer."""

    def __init__(self, kind):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(WORDS, 12), torch.nn.Linear(32, CLASSES)
        self.recurrent = kind(12, 16, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        outputs, state = self.recurrent(self.words(input_ids))
        return self.head(outputs), state


def _convnext(models):
    blocks = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 2)]
    return models.ConvNeXt(blocks, layer_scale=0.5, num_classes=CLASSES)


def _efficientnet(models):
    kinds = models.efficientnet
    blocks = [kinds.FusedMBConvConfig(2, 3, 1, 8, 8, 1), kinds.MBConvConfig(4, 5, 2, 8, 16, 2)]
    return models.EfficientNet(blocks, 0.0, 0.0, CLASSES, last_channel=32)


def _mobilenet_v2(models):
    blocks = [[1, 8, 1, 1], [4, 16, 2, 2]]
    return models.MobileNetV2(CLASSES, 0.25, blocks, dropout=0.0)


def _mobilenet_v3(models):
    block = functools.partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [block(8, 3, 16, 8, True, "RE", 1), block(8, 5, 24, 16, True, "HS", 2)]
    return models.MobileNetV3(blocks, 32, CLASSES, dropout=0.0)


def _swin(models):
    return models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], stochastic_depth_prob=0.0, num_classes=CLASSES)


_ENCODER = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
_NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
_TOKENS = dict(vocab_size=WORDS, bos_token_id=1, eos_token_id=2)
_padded = functools.partial(text, padded=True)

# Dropout is off, as no two libraries draw the same masks.
ARCHITECTURES = {
    "torchvision-resnet": from_torchvision(lambda m: m.ResNet(m.resnet.BasicBlock, [1, 1, 1, 1], CLASSES), 33),
    "torchvision-mobilenet-v2": from_torchvision(_mobilenet_v2, 12),
    "torchvision-mobilenet-v3": from_torchvision(_mobilenet_v3),
    "torchvision-convnext": from_torchvision(_convnext),
    "torchvision-efficientnet": from_torchvision(_efficientnet),
    "torchvision-densenet": from_torchvision(lambda m: m.DenseNet(4, (2, 2), 8, num_classes=CLASSES)),
    "torchvision-vit": from_torchvision(lambda m: m.VisionTransformer(32, 8, 2, 2, 16, 24, num_classes=CLASSES)),
    "torchvision-swin": from_torchvision(_swin, 20),
    "timm-vit": from_timm("vit_tiny_patch16_224", img_size=32, embed_dim=12, depth=2),
    "timm-convnext-v2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "timm-mlp-mixer": (lambda: vision()[1].models.MlpMixer(CLASSES, 32, 3, 8, 2, 16), images(32)),
    "timm-nfnet": from_timm("test_nfnet"),
    "transformers-bert": from_transformers("BertForMaskedLM", _padded, **_TOKENS, **_ENCODER, **_NO_DROPOUT),
    "transformers-gpt2": from_transformers(
        "GPT2LMHeadModel",
        functools.partial(text, labelled=True),
        **_TOKENS,
        **dict(n_embd=16, n_layer=2, n_head=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    ),
    "transformers-llama": from_transformers("LlamaForCausalLM", _padded, **_TOKENS, **_ENCODER, num_key_value_heads=1),
    "transformers-t5": from_transformers(
        "T5ForConditionalGeneration",
        functools.partial(text, padded=True, decoded=True),
        **dict(vocab_size=WORDS, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, dropout_rate=0.0),
    ),
    "torch-lstm": (lambda: Tagger(torch.nn.LSTM), text),
    "torch-gru": (lambda: Tagger(torch.nn.GRU), text),
}


def build(name):
    """The model and its maker of batches. Noise on every weight keeps zeros from hiding a branch's gradients."""
    make, batch = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.02 if parameter.ndim > 2 else 0.1)
    return model.train(), batch
