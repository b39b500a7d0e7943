"""A signal chain in CuPy, a text encoder and an image classifier. Each keeps an input buffer, as engines do."""

import cupy
import torch
import torchvision
import transformers

import aiogpu

INPUTS = {
    "radar": lambda rng: rng.standard_normal((32, 2048), "float32").view("complex64"),
    "encoder": lambda rng: rng.integers(0, 30_000, (1, 64)),
    "resnet": lambda rng: rng.integers(0, 256, (1, 3, 224, 224), "uint8"),
}


def to_numpy(array):
    return array.get() if isinstance(array, cupy.ndarray) else array.cpu().numpy()


def _on_gpu(build, shape, dtype):
    torch.manual_seed(0)
    return build().eval().cuda().requires_grad_(False), torch.zeros(shape, dtype=dtype, device="cuda")


def _small_bert():
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    return transformers.BertModel(transformers.BertConfig(**sizes))


@aiogpu.function(setup=lambda: (cupy.exp(1j * cupy.arange(1024.0) ** 2), cupy.zeros((32, 1024), "complex64")))
def radar(state, echoes):
    chirp, buffer = state
    buffer[...] = cupy.fft.ifft(cupy.fft.fft(echoes) * chirp)
    return cupy.abs(cupy.fft.fft(buffer, axis=0)).max(axis=0)


@aiogpu.function(setup=lambda: _on_gpu(_small_bert, (1, 64), torch.int64), instances=2)
def encoder(state, tokens):
    model, buffer = state
    return model(input_ids=buffer.copy_(torch.from_dlpack(tokens))).last_hidden_state.mean(1)


@aiogpu.function(setup=lambda: _on_gpu(torchvision.models.resnet50, (1, 3, 224, 224), torch.float32))
def resnet(state, pixels):
    model, buffer = state
    return model(buffer.copy_(torch.from_dlpack(pixels)) / 255)
