"""What a trial runs on its machine, and how to read what it printed."""

import re

# Opening a context is not enough: an old card fails only at its first operation.
_OPERATION = "import torch; x = torch.ones(8, 8, device='cuda'); print('sum', (x @ x).sum().item())"
CUDA_ANSWER = "sum 512.0"

# The default image sets PYTORCH_VERSION. Of the keys only the names are printed.
COMMAND = f"""\
missing=
command -v python >/dev/null || missing=python
[ -n "${{PYTORCH_VERSION+set}}" ] || missing="$missing PYTORCH_VERSION"
keys=$(env | sed -n 's/^\\([A-Za-z_]*_API_KEY\\)=.*/\\1/p')
echo missing: $missing
echo keys: $keys
command -v python >/dev/null || exit 1
said=$(python -c "{_OPERATION}" 2>&1)
printf '%s\\n' "$said"
echo "cuda: $(printf '%s\\n' "$said" | grep -E '^sum |Error' | tail -n 1)"
[ -z "$missing$keys" ] && printf '%s\\n' "$said" | grep -qx '{CUDA_ANSWER}'
"""


def read_answers(log: str) -> dict[str, str]:
    """The lines `missing`, `keys` and `cuda`, as far as the command got."""
    return dict(re.findall(r"^(missing|keys|cuda): ?(.*)$", log, re.MULTILINE))
