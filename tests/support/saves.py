"""Small stand-ins for the files that training frameworks save, in their real formats."""

import io
import json
import pickle
import zipfile


class _Storage:
    def __init__(self, key):
        self.key = key


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return ("storage", "float", value.key, "cpu", 1) if isinstance(value, _Storage) else None


def torch_file(step, size=2000, tensors=3, written=3):
    """As from `torch.save`. With fewer `written`, as when an exception has interrupted it."""
    index, file = io.BytesIO(), io.BytesIO()
    _Pickler(index, protocol=2).dump([step, *(_Storage(str(key)) for key in range(tensors))])
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), index.getvalue())
        for key in range(written):
            archive.writestr(zipfile.ZipInfo(f"archive/data/{key}"), opaque(step, size // tensors))
    return file.getvalue()


def safetensors_file(step, size=2000):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + opaque(step, size)


def opaque(step, size=2000):
    return (f"<{step:06}>".encode() * size)[:size]


def trainer_files(step, size=2000):
    """In the order in which Trainer writes them."""
    return {
        "config.json": b'{"model_type": "bert"}',
        "model.safetensors": safetensors_file(step, size),
        "training_args.bin": torch_file(0, 30),
        "optimizer.pt": torch_file(step, size),
        "scheduler.pt": torch_file(step, 30),
        "rng_state.pth": torch_file(step, 30),
        "trainer_state.json": json.dumps({"global_step": step}).encode(),
    }


def accelerate_files(step):
    return {
        "model.safetensors": safetensors_file(step),
        "optimizer.bin": torch_file(step),
        "random_states_0.pkl": torch_file(step, 30),
    }


def distributed_files(step):
    return {
        "__0_0.distcp": opaque(step),
        "__1_0.distcp": opaque(step),
        ".metadata": opaque(step, 9),
    }
