"""Calibrations of versions 1 and 2, brought to today's form as they load. They give the results that they gave."""

from typing import Any, Final

import msgspec

from onnxdrop.options.sampling import CONTENT
from onnxdrop.passes.sites.site import FURTHER_KINDS
from onnxdrop.passes.sites.spec import AUTO, MAIN_ONLY, TRAINED, USUAL

# They held a hash of so many bytes for each different row, up to this many.
_HASH_BYTES, _MOST_HASHES = 6, 4096
_DEFAULTS_OF_THEN: Final[dict[str, Any]] = {"keep_clipped": True}


def migrated(document: dict[str, Any], version: int) -> dict[str, Any]:
    """ValidationError: a member that has to change is damaged."""
    if version >= 3:
        return document
    sampling = msgspec.convert(document.get("sampling"), dict[str, Any]) | _DEFAULTS_OF_THEN
    if isinstance(sites := sampling.get("sites"), str):
        sampling["sites"] = _without_config(sites) + f",{MAIN_ONLY}" * (version == 1 and sites != "existing")
    if version == 1 or document.get("row_keys") == CONTENT:
        sampling["coarse_keys"] = True
    if sampling.get("precision") == "int8":
        sampling["rounds_input"] = True
    changed: dict[str, Any] = {"sampling": sampling, "input_digest": _digest(document), "ignores_card": True}
    for fit in ("monte_carlo", "one_pass"):
        changed[fit] = msgspec.convert(document.get(fit), dict[str, Any]) | {"lenient": True}
    if isinstance(document.get("reading"), dict):
        changed["reading"] = document["reading"] | {"assumes_scale": True}
    return document | changed


def _without_config(sites: str) -> str:
    """They knew no config, so `auto` was the usual sites, and today's further words were names of tensors."""
    items = []
    for item in sites.split(","):
        name = item.partition("=")[0].strip()
        if name in (TRAINED, USUAL, *FURTHER_KINDS):
            items.append(f"tensor:{item.strip()}")
        else:
            items.append(item.replace(AUTO, USUAL, 1) if name == AUTO else item)
    only_limits = all(item.strip().startswith(("last=", "in=")) for item in items)
    return ",".join([USUAL] * only_limits + items)


def _digest(document: dict[str, Any]) -> dict[str, Any] | None:
    """The hashes add up to it if they are those of all the rows."""
    packed = msgspec.convert(document.get("fingerprints"), bytes)
    if len(packed) % _HASH_BYTES:
        raise msgspec.ValidationError("fingerprints is cut short")
    hashes = [int.from_bytes(packed[at : at + _HASH_BYTES], "little") for at in range(0, len(packed), _HASH_BYTES)]
    if not hashes or len(hashes) >= _MOST_HASHES:
        return None
    return {"rows": len(hashes), "total": f"{sum(hashes):016x}"}
