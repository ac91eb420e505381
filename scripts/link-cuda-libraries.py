"""Give pip's CUDA runtime and NCCL the names that a linker looks for. The wheels have only numbered ones."""

import sysconfig
from pathlib import Path

for name in ("cu13/lib/libcudart.so.13", "nccl/lib/libnccl.so.2"):
    library = Path(sysconfig.get_path("purelib"), "nvidia", name).resolve(strict=True)
    link = library.with_suffix("")
    link.unlink(missing_ok=True)
    link.symlink_to(library.name)
