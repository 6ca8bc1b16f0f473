"""Tiny configurations of models from transformers, diffusers and PEFT."""

from functools import partial

import diffusers
import peft
import torch
import transformers

from tests.training.state.zoo import Member

VOCABULARY = 32
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = {**SMALL, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 8}
ROUTED = {**DECODER, "num_experts_per_tok": 2, "output_router_logits": True}
LONG = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 8}


def tokens(index):
    """Shorter and longer than the rotary embeddings' original context, and longer as time goes."""
    return torch.randint(3, VOCABULARY, (2, [9, 5, 12, 10, 11, 6, 10][index % 7] + index // 10))


def language(kind, auto=transformers.AutoModelForCausalLM, adapter=None, **config):
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **config))
    model = peft.get_peft_model(model, adapter()) if adapter else model

    def loss(index):
        batch = tokens(index)
        return model(input_ids=batch, labels=batch).loss

    return Member(model.train(), loss)


def rotary(kind, **rope):
    length = {"max_position_embeddings": 32} if kind != "dynamic" else {}
    return language("llama", **DECODER | length, rope_parameters={"rope_type": kind, **rope})


def recomputed():
    member = language("qwen3", **DECODER, use_cache=False)
    member.model.gradient_checkpointing_enable()
    return member


def adaptive_lora():
    schedule = {"total_step": 8, "tinit": 1, "tfinal": 2, "deltaT": 1, "init_r": 4, "target_r": 2}
    adapter = partial(peft.AdaLoraConfig, target_modules=["q_proj", "v_proj"], **schedule)
    member = language("llama", adapter=adapter, **DECODER)
    member.optimizer.register_step_post_hook(
        lambda optimizer, *_: member.model.base_model.update_and_allocate(
            int(next(iter(optimizer.state.values()))["step"])
        )
    )
    return member


def vision(kind, **config):
    config = transformers.AutoConfig.for_model(kind, **config)
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    labels = torch.tensor([0, 1])
    return Member(model, lambda _: model(torch.randn(2, 3, 16, 16), labels=labels).loss)


def speech():
    convolutions = {"conv_dim": [8, 8], "conv_stride": [2, 2], "conv_kernel": [4, 2]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(**SMALL, **convolutions, **positions, mask_time_length=2)
    model = transformers.Wav2Vec2ForCTC(config).train()
    return Member(model, lambda _: model(torch.randn(2, 96), labels=tokens(1)).loss)


def unet():
    model = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        time_embedding_type="fourier",
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    average = diffusers.EMAModel(model.parameters())
    return Member(
        model,
        lambda index: model(torch.randn(2, 3, 8, 8), index + 1).sample.square().mean(),
        after=lambda _: average.step(model.parameters()),
        extra=average.state_dict,
        state={"average": average},
    )


def diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=4, num_layers=1, sample_size=4
    ).train()
    labels = torch.tensor([1, 2])
    return Member(model, lambda _: model(torch.randn(2, 4, 4, 4), labels, labels).sample.std())


def autoencoder(kind, **options):
    model = kind(block_out_channels=(8,), norm_num_groups=2).train()
    return Member(model, lambda _: model(torch.randn(2, 3, 8, 8), **options).sample.square().mean())


def members():
    lora = partial(peft.LoraConfig, r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    vera = partial(peft.VeraConfig, r=2, save_projection=False, target_modules=["q_proj"])
    prompt = partial(peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=2)
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    t5 |= {"vocab_size": VOCABULARY, "decoder_start_token_id": 0}
    sequence = transformers.AutoModelForSeq2SeqLM
    return {
        "gpt2": partial(language, "gpt2", vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2),
        "bert": partial(language, "bert", transformers.AutoModelForMaskedLM, **SMALL),
        "t5": partial(language, "t5", sequence, **t5),
        "llama, dynamic rope": partial(rotary, "dynamic", factor=2.0),
        "llama, longrope": partial(rotary, "longrope", factor=4.0, **LONG),
        "llama, yarn": partial(rotary, "yarn", factor=4.0, original_max_position_embeddings=8),
        "gemma2": partial(language, "gemma2", **DECODER, sliding_window=4),
        "qwen3, recomputed": recomputed,
        "mixtral": partial(language, "mixtral", **ROUTED, num_local_experts=4),
        "qwen3-moe": partial(
            language, "qwen3_moe", **ROUTED, num_experts=4, moe_intermediate_size=8
        ),
        "switch": partial(language, "switch_transformers", sequence, **t5, num_experts=2),
        "mamba": partial(language, "mamba", **SMALL, state_size=4),
        "vit": partial(vision, "vit", **SMALL, image_size=16, patch_size=8),
        "resnet": partial(vision, "resnet", embedding_size=8, hidden_sizes=[8], depths=[1]),
        "wav2vec2": speech,
        "unet": unet,
        "dit": diffusion_transformer,
        "vae": partial(autoencoder, diffusers.AutoencoderKL, sample_posterior=True),
        "vq": partial(autoencoder, diffusers.VQModel),
        "lora": partial(language, "llama", adapter=lora, **DECODER),
        "dora": partial(language, "llama", adapter=partial(lora, use_dora=True), **DECODER),
        "vera": partial(language, "llama", adapter=vera, **DECODER),
        "adalora": adaptive_lora,
        "prompt tuning": partial(language, "llama", adapter=prompt, **DECODER),
    }
