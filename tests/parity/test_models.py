"""`check_parity` on whole models: a Llama that a user has rebuilt from TE's modules, against transformers' own."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from guardtrain import check_parity, te_reference

WIDTH, VOCABULARY, LAYERS = 32, 50, 3


@pytest.fixture
def tokens():
    torch.manual_seed(0)
    return torch.randint(VOCABULARY, (2, 12))


def llama(**changes):
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_hidden_layers": LAYERS,
    }
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, rms_norm_eps=1e-5, **sizes | changes)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def build(te):
    class Swapped(nn.Module):
        """It holds its hidden states time first, as TE does by default, and was written for a GPU."""

        def __init__(self, every=(), last=(), norm=te.RMSNorm, eps=1e-5, scale=1.0, count=LAYERS):
            super().__init__()
            plain = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "device": "cuda"}
            plain |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, **dict(every)}
            self.head, self.scale = te.Linear(WIDTH, VOCABULARY, bias=False), scale
            self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), norm(WIDTH, eps=eps)
            self.blocks = nn.ModuleList(
                te.TransformerLayer(WIDTH, 48, 2, **plain | dict(last if i == count - 1 else ()))
                for i in range(count)
            )

        def forward(self, tokens):
            x = self.embed(tokens.to("cuda")).transpose(0, 1).contiguous() * self.scale
            angles = te.RotaryPositionEmbedding(WIDTH // 2)(len(x)).cuda()
            for block in self.blocks:
                x = block(x, rotary_pos_emb=angles)
            return self.head(self.norm(x)).transpose(0, 1)

    def built(**mistakes):
        with te_reference.cuda_on_cpu():
            return Swapped(**mistakes).cuda()

    return built


pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its model would go to the GPU")


def test_a_right_model_agrees_and_takes_the_weights(build, tokens):
    swapped, mine = build(), llama()
    result = check_parity(swapped, mine, tokens)
    assert result.agrees and list(result.layers) == ["blocks.0", "blocks.1", "blocks.2"], result
    swapped.load_state_dict(result.weights, strict=False)
    with te_reference.cuda_on_cpu():
        torch.testing.assert_close(swapped(tokens), mine(tokens).logits)
    assert "load_state_dict" not in str(check_parity(swapped, mine, tokens[:, :2].repeat(4, 4)))


def test_what_only_the_last_layer_has_is_named_there(build, tokens):
    swapped = build(every={"hidden_dropout": 0.1}, last={"output_layernorm": True}, norm=nn.Identity)
    result = check_parity(swapped, llama(), tokens)
    starts = [
        "In every layer: Dropout",
        "In blocks.2: Norms come",
        "In the final norm and",
        "The final norm is absent",
    ]
    assert len(result.differences) == 4 and all(map(str.startswith, result.differences, starts)), result
    assert result.fixes == {"hidden_dropout": 0.0} and not result.layers["blocks.2"].fixes["output_layernorm"]


@pytest.mark.parametrize(
    ("mistake", "mine", "words"),
    [
        ({"eps": 1e-6}, {}, "The final norm's epsilon is 1e-06 in the TE model and 1e-05 in yours"),
        ({"scale": 8.0}, {}, "The output of the embedding is 0.125 times as large in your model"),
        ({}, {"tie_word_embeddings": True}, "The head is a weight of its own in the TE model and tied"),
        ({"count": 2}, {}, "The TE model runs 2 layers and yours 3"),
    ],
)
def test_what_lies_around_the_layers(build, tokens, mistake, mine, words):
    result = check_parity(build(**mistake), llama(**mine), tokens)
    assert len(result.differences) == 1 and words in result.differences[0] and result.matters, result


def chained(blocks, x):
    return blocks[1](blocks[0](x))


class Wired(nn.Module):
    """It returns only its loss. Its two tables have one shape, and are declared in the given `order`."""

    def __init__(self, te, wiring=chained, order=("words", "places"), eps=1e-5):
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.Embedding(VOCABULARY, WIDTH) for name in order})
        plain = {
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "attn_input_format": "bshd",
            "device": "cpu",
        }
        self.blocks = nn.ModuleList(te.TransformerLayer(WIDTH, 48, 2, **plain) for _ in range(2))
        self.norm, self.head, self.wiring = nn.LayerNorm(WIDTH, eps), nn.Linear(WIDTH, VOCABULARY), wiring

    def forward(self, tokens):
        x = self.tables.words(tokens) + self.tables.places(torch.arange(tokens.shape[1]))
        return F.cross_entropy(self.head(self.norm(self.wiring(self.blocks, x))).mT, tokens)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"order": ("places", "words")}, None),
        ({"wiring": lambda b, x: b[1](checkpoint(b[0], x, use_reentrant=True))}, None),
        ({"eps": 1e-3}, "The output of the final norm and head differs"),
        ({"wiring": lambda b, x: b[1](x + b[0](x))}, "The input of layer 1 differs"),
        ({"wiring": lambda b, x: b[1](b[0](b[0](x)))}, "runs 2 layers in 3 calls"),
        ({"wiring": lambda b, x: b[1](b[0](x).detach())}, "Look for a detach"),
        (
            {"wiring": lambda b, x: b[1](F.dropout(b[0](x), 0.2, b.training))},
            "dropout is [0.2] in the TE model",
        ),
    ],
)
def test_how_the_layers_are_wired(te, tokens, change, words):
    result = check_parity(Wired(te, **change), Wired(te), tokens)
    assert [words in each for each in result.differences] == [True] * bool(words), result
