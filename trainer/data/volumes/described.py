"""The `dataset.json` of the Medical Segmentation Decathlon and of nnU-Net, which names channels and labels."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.configs.errors import InputError

_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Description:
    modalities: tuple[str, ...] = ()  # by channel
    labels: dict[str, str] = field(default_factory=dict)  # as `data.mask_values`


def read_description(root: Path, scan: Path) -> Description:
    """Reads the nearest `dataset.json`, looking from the scan's folder up to `root`."""
    folders = [folder for folder in scan.parents if folder.is_relative_to(root)] or [root]
    if not (path := next((one / "dataset.json" for one in folders if (one / "dataset.json").is_file()), None)):
        return Description()
    require_inside_roots(path, str(path))
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_BYTES))
        channels = document.get("channel_names") or document.get("modality") or {}
        modalities = (
            tuple(str(channels[key]) for key in sorted(channels, key=int)) if isinstance(channels, dict) else ()
        )
        return Description(modalities, _labels(document.get("labels") or {}))
    except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}; mend it, or take it away") from None


def _labels(given: dict[str, object]) -> dict[str, str]:
    """The Decathlon maps values to names, and nnU-Net names to values. Its multi-value regions name no class."""
    is_by_value = all(key.isdecimal() and isinstance(name, str) for key, name in given.items())
    pairs: list[tuple[object, object]]
    pairs = list(given.items()) if is_by_value else [(value, name) for name, value in given.items()]
    pairs = [(value[0] if isinstance(value, list) and len(value) == 1 else value, name) for value, name in pairs]
    labels: dict[str, str] = {}
    for value, name in pairs:
        for one in map(str, map(int, value)) if isinstance(value, list) else ():
            labels.setdefault(one, one)
        if not isinstance(value, list):
            key, text = str(int(str(value))), "".join(filter(str.isprintable, str(name)))[:180].strip()
            labels[key] = f"{text} {key}".strip() if not text or text in labels.values() else text
    return dict(sorted(labels.items(), key=lambda item: int(item[0]))) if len(labels) > 1 else {}
