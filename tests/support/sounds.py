"""Real classes of speech and music models with random weights, and what the stock libraries make with them."""

import io

import av
import diffusers
import numpy as np
import torch
import transformers

from omni_transformers.tiny import _byte_tokenizer, save_vits

_WORDS = 259  # of the tokenizer that has a token for each byte
_CODEC = {"hidden_size": 8, "num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": 32, "num_lstm_layers": 1}
_VOCODER = {"upsample_initial_channel": 16, "upsample_rates": [4, 4], "upsample_kernel_sizes": [8, 8]}
_VOCODER |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]], "initializer_range": 0.2}
_T5 = {"vocab_size": _WORDS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def save_speecht5(folder):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    nets = {"speech_decoder_prenet_units": 16, "speech_decoder_postnet_units": 16, "speaker_embedding_dim": 8}
    config = transformers.SpeechT5Config(
        vocab_size=_WORDS, hidden_size=16, num_mel_bins=8, initializer_range=0.2, **sizes, **nets
    )
    model = transformers.SpeechT5ForTextToSpeech(config)
    model.speech_decoder_postnet.prob_out.bias.data.fill_(-3)  # or it would stop at its first frame
    model.save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)
    vocoder = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(model_in_dim=8, **_VOCODER))
    vocoder.save_pretrained(folder / "vocoder")
    np.save(folder / "ann.npy", torch.randn(8).numpy())
    return {"vocoder": str(folder / "vocoder"), "voices": {"ann": str(folder / "ann.npy")}}


def save_musicgen(folder):
    decoder = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "ffn_dim": 32, "num_attention_heads": 2}
    config = transformers.MusicgenConfig(
        text_encoder=transformers.T5Config(**_T5).to_dict(),
        audio_encoder=transformers.EncodecConfig(**_CODEC, target_bandwidths=[60.0]).to_dict(),
        decoder={**decoder, "num_codebooks": 2, "pad_token_id": 32, "bos_token_id": 32, "initializer_factor": 0.2},
    )
    model = transformers.MusicgenForConditionalGeneration(config)
    _fill_codebooks(model.audio_encoder)
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 32)
    model.generation_config = transformers.GenerationConfig(do_sample=True, guidance_scale=3, max_length=12, **tokens)
    model.save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)
    return {}


def save_bark(folder):
    part = {"block_size": 600, "num_layers": 1, "num_heads": 2, "hidden_size": 16, "initializer_range": 0.2}
    config = transformers.BarkConfig(
        semantic_config={**part, "input_vocab_size": 400, "output_vocab_size": 40},
        coarse_acoustics_config={**part, "input_vocab_size": 100, "output_vocab_size": 100},
        fine_acoustics_config={**part, "input_vocab_size": 33, "output_vocab_size": 33, "n_codes_total": 4},
        codec_config=transformers.EncodecConfig(**_CODEC, target_bandwidths=[60.0]).to_dict(),
    )
    model = transformers.BarkModel(config)
    _fill_codebooks(model.codec_model)
    semantic = {"eos_token_id": 30, "semantic_pad_token": 30, "semantic_vocab_size": 30, "text_encoding_offset": 40}
    semantic |= {"text_pad_token": 398, "semantic_infer_token": 399, "max_new_tokens": 6, "do_sample": True}
    model.generation_config = transformers.GenerationConfig(
        semantic_config=semantic,
        coarse_acoustics_config={"coarse_semantic_pad_token": 98, "coarse_infer_token": 99, "do_sample": True},
        fine_acoustics_config={"n_fine_codebooks": 4, "max_fine_input_length": 64, "max_fine_history_length": 32},
        sample_rate=24000,
        codebook_size=32,
    )
    model.save_pretrained(folder)
    transformers.BarkProcessor(_byte_tokenizer()).save_pretrained(folder)
    return {}


def save_stable_audio(folder):
    text_encoder = transformers.T5EncoderModel(transformers.T5Config(**_T5))
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "num_key_value_attention_heads": 2, "time_proj_dim": 8}
    widths = {"cross_attention_dim": 4, "global_states_input_dim": 32, "cross_attention_input_dim": 16}
    vae = {"encoder_hidden_size": 6, "downsampling_ratios": [2, 2], "decoder_channels": 3, "channel_multiples": [2, 4]}
    diffusers.StableAudioPipeline(
        vae=diffusers.AutoencoderOobleck(**vae, decoder_input_channels=3, sampling_rate=8000),
        text_encoder=text_encoder,
        projection_model=diffusers.StableAudioProjectionModel(16, 16, min_value=0, max_value=32),
        tokenizer=_byte_tokenizer(model_max_length=32),
        transformer=diffusers.StableAudioDiTModel(200, 3, num_layers=2, out_channels=3, **sizes, **widths),
        scheduler=diffusers.EDMDPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"),
    ).save_pretrained(folder)
    return {}


def _fill_codebooks(codec):
    """They start as zeros, which would make every token sound alike."""
    for layer in codec.quantizer.layers:
        layer.codebook.embed.normal_()


# Each saves a model, and returns the settings that it needs.
SAVERS = {
    "vits": lambda folder: save_vits(folder) and {},
    "speecht5": save_speecht5,
    "musicgen": save_musicgen,
    "bark": save_bark,
    "stable_audio": save_stable_audio,
}


def save_sound_model(name, folder):
    torch.manual_seed(0)
    return folder, SAVERS[name](folder)


def stock_sounds(folder, settings, texts, seed, **forward_params):
    """What transformers' pipeline makes of each text in turn, after one `manual_seed`, and the rate."""
    options = {}
    if "vocoder" in settings:
        options["vocoder"] = transformers.SpeechT5HifiGan.from_pretrained(settings["vocoder"])
        forward_params["speaker_embeddings"] = torch.from_numpy(np.load(settings["voices"]["ann"]))[None]
    pipeline = transformers.pipeline("text-to-audio", str(folder), **options)
    torch.manual_seed(seed)
    sounds = [pipeline(text, forward_params=dict(forward_params))["audio"] for text in texts]
    return np.concatenate(sounds)[None], pipeline.sampling_rate


def decoded(file, **options):
    """A file's samples, mixed down to one channel, and their rate."""
    resampler = av.AudioResampler("flt", "mono")
    with av.open(io.BytesIO(file), **options) as container:
        frames = [made for frame in [*container.decode(audio=0), None] for made in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate
