"""Tensors of every kind that a donor may have to send."""

import torch


def state(device="cpu"):
    torch.manual_seed(0)
    noise = torch.randint(256, (40_000,), dtype=torch.uint8).to(device)
    return [
        noise.view(torch.float32).view(100, 100),
        noise.view(torch.bfloat16).view(2, 10_000).t(),
        noise.view(torch.float8_e4m3fn).view(2, 2, 10_000)[:, :, 1::3],
        noise[:9600].view(torch.float32).view(2, 3, 20, 20).to(memory_format=torch.channels_last),
        noise[1:700] > 100,
        torch.randn(300, dtype=torch.complex128).to(device).conj(),
        torch.empty(0, 4, device=device),
        torch.tensor(7.0),
        torch.ones(1, device=device).expand(2000),
        *(torch.full((n,), n, dtype=torch.int16, device=device) for n in range(100)),
    ]


def blank(tensors):
    """The same shapes; the first has other strides than its donor's."""
    zeros = [torch.zeros(t.shape, dtype=t.dtype, device=t.device) for t in tensors]
    return [zeros[0].t(), *zeros[1:]]
