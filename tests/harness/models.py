import torch


def awkward(seed, device="cpu"):
    """Every kind of tensor that a module can hold, filled differently for each seed."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape, dtype=torch.float32):
        count = torch.Size(shape).numel() * dtype.itemsize
        raw = torch.randint(0, 2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8, generator=generator)
        return raw.to(device).view(dtype).view(shape)

    model = torch.nn.Module()
    model.weight = model.tied = torch.nn.Parameter(noise(2200, 2000))
    model.frozen = torch.nn.Parameter(noise(7, dtype=torch.bfloat16), requires_grad=False)
    names = "bool uint8 int8 int16 uint16 int32 int64 half double cfloat cdouble float8_e4m3fn float8_e5m2"
    buffers = {f"of_{name}": noise(3, 5, dtype=getattr(torch, name)).t() for name in names.split()} | {
        "scalar": noise(),
        "empty": torch.empty(0, 3, device=device),
        "transposed": noise(2100, 2000).t(),
        "strided": noise(2, 8_400_000)[:, ::2],
        "channels_last": noise(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "laid_out_differently": noise(600, 600).t() if seed % 2 else noise(600, 600),
    }
    for name, buffer in (buffers | {f"small_{number}": noise(200_001) for number in range(7)}).items():
        model.register_buffer(name, buffer)
    return model


def bits(model):
    """Bytes and not values, as some of the noise is NaN."""
    state = model.state_dict().items()
    return {
        name: t.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes() for name, t in state if t.numel()
    }
