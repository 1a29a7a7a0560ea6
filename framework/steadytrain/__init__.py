"""A trainer for speech and diffusion models, with each cure for NaN a config flag.

The public API is this package's names, and those of `.nn`, `.data`, `.diffusion`, `.optim`,
`.testing`, `.fields`, `.pretrained`, `.errors` and `.integrations`. See docs/reference/api.md.
"""

import lazy_loader

# __init__.pyi lists the names. Each is imported on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
