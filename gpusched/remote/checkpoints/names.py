"""What the name of a file or folder in a checkpoint folder tells about it."""

import posixpath
import re

_WEIGHTS = re.compile(
    r"""\.(pt|pth|ckpt|bin|safetensors|distcp|pkl|pickle|np[yz]|msgpack|h5|hdf5|keras|joblib
    | tar|zip|index|data-\d+-of-\d+)$""",
    re.VERBOSE,
)
_LOG = re.compile(
    r"""\.(log|csv|tsv|jsonl|ndjson|out|err|wandb)(\.\d+)?$
    | \.tfevents\.
    | (^|[/_.-])(logs?|metrics|history|loss(es)?|stdout|stderr)([_.-][^/]*)?$
    | (^|/)(logs?|tb|tensorboard|wandb|mlruns)/""",
    re.VERBOSE,
)
_TEMPORARY = re.compile(
    r"""(^|[/_.-])tmp([_.-][^/]*|\w{6,8}(\.[^/]*)?)?$
    | \.(temp|part|partial|new|incomplete|lock)$ | ~$ | (^|/)\.nfs
    # A folder counts only if it is named for one save. Others, such as `tmp_trainer`, hold many.
    | (^|/)tmp-checkpoint-\d+/ | \.tmp/ | -tmp[-\d]*/""",
    re.VERBOSE,
)
# Written once, or of no use in resuming.
_DESCRIPTIVE = re.compile(
    r"""\.(ya?ml|toml|py|md|png|jpe?g|svg|gif|html|pdf)$
    | (^|[/_.-])(config|args|hparams|vocab|merges|tokenizer|tokens)[^/]*\.(json|txt|model)$
    | (^|/)(training_args\.bin|\.gitkeep|\.gitignore)$""",
    re.VERBOSE,
)
_NUMBERED = re.compile(
    r"""(^|[^a-z])
    (step|epoch|ep|iter|iteration|it|checkpoint|chkpt|ckpt|save|snapshot|batch|update|round)
    s?[-_=. ]?\d | ^\d+$""",
    re.VERBOSE | re.IGNORECASE,
)
_SHARD = re.compile(r"rank|shard|part|node|worker|-of-", re.IGNORECASE)
_VERSION = re.compile(r"best|last|latest|final|prev(ious)?|old|bak|[\W_]", re.IGNORECASE)
_FILLER = re.compile(r"((step|epoch|iter(ation)?)\W?_?)?\d+|checkpoint|ckpt|model", re.IGNORECASE)

# The files that Trainer, Accelerate and torch.distributed.checkpoint write last.
MARKER = re.compile(r"trainer_state\.json|random_states_\d+\.pkl|(__\d+)?\.metadata")
AFTER_MARKER = re.compile(r"(rng_state|random_states_|custom_checkpoint_)[^/]*$|\.metadata$")
BEFORE_MARKER = re.compile(
    r"(model|pytorch_model|adapter_model|optimizer|scheduler)[^/]*\.(safetensors|bin|pt)|[^/]*\.distcp"
)
FRAMEWORK_FOLDER = re.compile(r"checkpoint[-_]\d+")


def is_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(path)) and not _DESCRIPTIVE.search(path)


def is_log(path: str) -> bool:
    """A file that grows all the time, and of which any beginning is worth having."""
    return bool(_LOG.search(path)) and not _WEIGHTS.search(path) and not is_temporary(path)


def is_temporary(path: str) -> bool:
    return bool(_TEMPORARY.search(path))


def is_state(path: str) -> bool:
    """Whether a job may need this file, whole, in order to resume."""
    return not (is_log(path) or is_temporary(path) or _DESCRIPTIVE.search(path))


def is_lightning(path: str) -> bool:
    """Named as Lightning names its files, each of which holds a whole save."""
    return bool(re.search(r"(=[^/]*|(^|/)last(-v\d+)?)\.ckpt$", path))


def is_records(path: str) -> bool:
    """A file of results, to which a job may append in place of saving."""
    stem, suffix = posixpath.splitext(path)
    return suffix in (".jsonl", ".ndjson") and not is_log(stem)


def is_numbered(path: str) -> bool:
    """Whether it is named for a moment in training, as `step-100` is."""
    name = posixpath.basename(path)
    return bool(_NUMBERED.search(name)) and not _SHARD.search(name)


def is_shard(path: str) -> bool:
    """Whether it is named as one process's part of a save."""
    return is_weights(path) and bool(path.endswith(".distcp") or _SHARD.search(path))


def numbers(path: str) -> list[int]:
    return [int(digits[:30]) for digits in re.findall(r"\d+", posixpath.basename(path))]


def without_numbers(path: str) -> str:
    return re.sub(r"[0-9a-f]{16,}|\d+", "0", path)


def family(path: str) -> str:
    """The same for versions of one file, such as `epoch-3.pt`, `best.pt` and `last.pt`."""
    folder, name = posixpath.split(path)
    unversioned = _VERSION.sub("", _FILLER.sub("", name))
    # Other numbers may count shards, and those belong to one save.
    counted = "" if is_numbered(name) else numbers(name) or ""
    return f"{folder}/{unversioned}{counted}"
