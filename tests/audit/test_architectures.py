"""The audit passes transformers' architectures, with padding, and names a leak planted in them."""

import pytest
import torch
import transformers as hf

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.debugging.audit.experiments import FAILED

WORDS = 64
LENGTH = 14
PAD, BOS, EOS, MASK = 0, 1, 2, 3
TEXT = {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = TEXT | LAYERS | {"num_key_value_heads": 2, "max_position_embeddings": 64}
BART = TEXT | {"d_model": 32, "decoder_start_token_id": BOS}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
T5 = TEXT | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": PAD}
IMAGE = LAYERS | {"image_size": 16, "patch_size": 4, "num_labels": 4}
SPEECH = LAYERS | {"vocab_size": WORDS, "conv_dim": (8, 8), "conv_stride": (4, 2)}
SPEECH |= {"conv_kernel": (8, 3), "num_conv_pos_embeddings": 8, "mask_time_length": 2}
SPEECH |= {"num_conv_pos_embedding_groups": 2}


def text(rng, left=False, length=LENGTH):
    """Rows that begin with BOS, end with EOS, and are padded."""
    lengths = torch.randint(6, length + 1, (6, 1), generator=rng)
    places = torch.arange(length) - (length - lengths) * left
    ids = torch.randint(4, WORDS, (6, length), generator=rng)
    real = (places >= 0) & (places < lengths)
    ids = ids.masked_fill(places == 0, BOS).masked_fill(places == lengths - 1, EOS)
    return {"input_ids": ids.masked_fill(~real, PAD), "attention_mask": real.long()}


def causal(rng, left=False):
    batch = text(rng, left)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def left_padded(rng):
    return causal(rng, left=True)


def masked(rng):
    batch = text(rng)
    ids = batch["input_ids"]
    chosen = (torch.rand(ids.shape, generator=rng) < 0.3) & (ids > MASK)
    labels = ids.masked_fill(~chosen, -100)
    return batch | {"input_ids": ids.masked_fill(chosen, MASK), "labels": labels}


def classified(rng, left=False):
    return text(rng, left) | {"labels": torch.randint(2, (6,), generator=rng)}


def left_classified(rng):
    return classified(rng, left=True)


def tagged(rng):
    batch = text(rng)
    tags = torch.randint(2, (6, LENGTH), generator=rng)
    return batch | {"labels": tags.masked_fill(batch["attention_mask"] == 0, -100)}


def spans(rng):
    start = torch.randint(1, 4, (6,), generator=rng)
    return text(rng) | {"start_positions": start, "end_positions": start + 1}


def transcripts(rng):
    target = text(rng, length=10)
    return target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)[:, 1:].clone()


def translated(rng):
    return text(rng) | {"labels": transcripts(rng)}


def images(rng):
    pixels = torch.randn(6, 3, 16, 16, generator=rng)
    return {"pixel_values": pixels, "labels": torch.randint(4, (6,), generator=rng)}


def spectrograms(rng):
    return {"input_features": torch.randn(6, 8, 24, generator=rng), "labels": transcripts(rng)}


def waveforms(rng):
    real = torch.arange(320) < torch.randint(200, 321, (6, 1), generator=rng)
    values = torch.randn(6, 320, generator=rng) * real
    return {"input_values": values, "attention_mask": real.long(), "labels": transcripts(rng)}


EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
ARCHITECTURES = {
    "LlamaForCausalLM": (DECODER, causal),
    "GPT2LMHeadModel": (TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4}, left_padded),
    "MistralForCausalLM": (DECODER | {"sliding_window": 4}, left_padded),
    "Qwen3ForCausalLM": (DECODER | {"head_dim": 8}, causal),
    "Gemma2ForCausalLM": (DECODER | {"head_dim": 8}, causal),
    "Gemma3ForCausalLM": (DECODER | {"head_dim": 8}, left_padded),
    "Phi3ForCausalLM": (DECODER, causal),
    "Olmo2ForCausalLM": (DECODER, causal),
    "GPTNeoXForCausalLM": (TEXT | LAYERS, causal),
    "OPTForCausalLM": (TEXT | LAYERS | {"ffn_dim": 48, "word_embed_proj_dim": 32}, left_padded),
    "BloomForCausalLM": (TEXT | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, left_padded),
    "FalconForCausalLM": (TEXT | LAYERS, causal),
    "LlamaForSequenceClassification": (DECODER, left_classified),
    "GPT2ForSequenceClassification": (TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4}, classified),
    "MixtralForCausalLM": (DECODER | EXPERTS | {"num_local_experts": 4}, causal),
    "Qwen3MoeForCausalLM": (
        DECODER | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
        left_padded,
    ),
    "MambaForCausalLM": (TEXT | {"hidden_size": 32, "num_hidden_layers": 2}, left_padded),
    "Mamba2ForCausalLM": (
        TEXT
        | {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 8}
        | {"n_groups": 1, "state_size": 8, "chunk_size": 4},
        causal,
    ),
    "BertForMaskedLM": (TEXT | LAYERS, masked),
    "BertForQuestionAnswering": (TEXT | LAYERS, spans),
    "RobertaForSequenceClassification": (TEXT | LAYERS, classified),
    "ElectraForTokenClassification": (TEXT | LAYERS | {"embedding_size": 16}, tagged),
    "DebertaV2ForSequenceClassification": (TEXT | LAYERS | {"pooler_hidden_size": 32}, classified),
    "DistilBertForMaskedLM": (TEXT | {"dim": 32, "n_layers": 2, "n_heads": 4}, masked),
    "ModernBertForMaskedLM": (TEXT | LAYERS | {"cls_token_id": BOS, "sep_token_id": EOS}, masked),
    "T5ForConditionalGeneration": (T5, translated),
    "BartForConditionalGeneration": (BART, translated),
    "SwitchTransformersForConditionalGeneration": (
        T5 | {"num_experts": 4, "expert_capacity": 4, "num_decoder_layers": 2},
        translated,
    ),
    "ViTForImageClassification": (IMAGE, images),
    "SwinForImageClassification": (
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2]}
        | {"window_size": 4, "num_labels": 4},
        images,
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 4},
        images,
    ),
    "ConvNextForImageClassification": (
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 4},
        images,
    ),
    "WhisperForConditionalGeneration": (
        BART | {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 16},
        spectrograms,
    ),
    "Wav2Vec2ForCTC": (SPEECH, waveforms),
}


def train(name, folder, plant=lambda model: None, dtype=torch.float32):
    """Return the alarms, and the checks by kind."""
    settings, make_batch = ARCHITECTURES[name]
    torch.manual_seed(0)
    model_class = getattr(hf, name)
    model = model_class(model_class.config_class(**settings)).train().to(dtype)
    plant(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    rng = torch.Generator().manual_seed(1)
    with vitals.watch(model, optimizer, dir=folder, audit=True) as run:
        for _ in range(5):
            model(**make_batch(rng)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    checks = {check.kind: check for check in build_report(run.path).checks}
    assert not [check for check in checks.values() if FAILED in " ".join(check.details)]
    return [finding for finding in run.findings if finding.is_alarm], checks


def slow_but_the_first(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * bool(i)) for i, name in enumerate(names)]


@pytest.mark.parametrize("name", slow_but_the_first(ARCHITECTURES))
def test_an_architecture_passes(name, tmp_path):
    alarms, checks = train(name, tmp_path)
    assert not list(map(str, alarms))
    make_batch = ARCHITECTURES[name][1]
    expected = {"sample_leak", "eval_mismatch", "stale_state"}
    if make_batch in (causal, left_padded, translated, spectrograms):
        expected.add("future_leak")
    if make_batch not in (images, spectrograms, waveforms):
        expected.add("padding_leak")
    assert not [checks[kind] for kind in expected if checks[kind].status != "passed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "MixtralForCausalLM", "MambaForCausalLM", "BertForMaskedLM"]
)
def test_an_architecture_passes_in_bfloat16(name, tmp_path):
    alarms, checks = train(name, tmp_path, dtype=torch.bfloat16)
    assert not [str(finding) for finding in alarms if finding.kind != "not_updating"]
    assert checks["precision_loss"].status == "passed", checks["precision_loss"].details


def without_mask(path, argument="attention_mask"):
    def plant(model):
        module = model.get_submodule(path)
        module.is_causal = False

        class Unmasked(type(module)):
            def forward(self, *args, **kwargs):
                return super().forward(*args[:1], **kwargs | {argument: None})

        module.__class__ = Unmasked

    return plant


def reads_the_next_position(model):
    class Ahead(type(model.backbone.layers[1].mixer)):
        def forward(self, x, **kwargs):
            return super().forward(x + x.roll(-1, 1), **kwargs)

    model.backbone.layers[1].mixer.__class__ = Ahead


def attention_along_the_batch(model):
    attention = next(m for name, m in model.named_modules() if name.endswith("1.attention"))

    class Transposed(type(attention)):
        def forward(self, x, *args, **kwargs):
            output = super().forward(x.transpose(0, 1), *args, **kwargs)
            return (output[0].transpose(0, 1), *output[1:])

    attention.__class__ = Transposed


PLANTED = {
    "GPT2LMHeadModel": ("future_leak", "transformer.h.1.attn"),
    "LlamaForCausalLM": ("future_leak", "model.layers.1.self_attn"),
    "MixtralForCausalLM": ("future_leak", "model.layers.1.self_attn"),
    "BartForConditionalGeneration": ("future_leak", "model.decoder.layers.0.self_attn"),
    "WhisperForConditionalGeneration": ("future_leak", "model.decoder.layers.0.self_attn"),
    "RobertaForSequenceClassification": ("padding_leak", "roberta.encoder.layer.1.attention.self"),
    "MambaForCausalLM": ("future_leak", "backbone.layers.1.mixer", reads_the_next_position),
    "ViTForImageClassification": (
        "sample_leak",
        "vit.layers.1.attention",
        attention_along_the_batch,
    ),
}


@pytest.mark.parametrize("name", slow_but_the_first(PLANTED))
def test_a_planted_leak_is_named(name, tmp_path):
    kind, where, *plant = PLANTED[name]
    alarms, checks = train(name, tmp_path, *plant or [without_mask(where)])
    assert [(finding.kind, finding.where) for finding in alarms] == [(kind, where)]
    assert checks[kind].status == "failed"
