"""Where a model runs."""

import torch

from anasyn.errors import AnasynError

Device = str | torch.device


def choose_device(device: Device) -> torch.device:
    """The device of that name, if it works. `auto` is CUDA where there is one, else the CPU."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AnasynError(f"The device {device} is not available. Try cpu or auto.") from error
