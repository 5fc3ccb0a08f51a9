"""The part of a recipe that says which file a server runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from woqtool.engines.remote.client import is_url
from woqtool.gate.yaml_file import Key, YamlFile
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.targets.quantized import Quantized

LAUNCH_KEYS = ("launch", "launch_timeout")


@dataclass(frozen=True)
class Served:
    name: str  # the variant's, or the file's without its folder
    weights: QuantizeSettings | Quantized
    is_variant: bool  # If not, nothing else audits the file.


def require_deployment_keys(document: YamlFile, key: Key, own: Mapping[str, Any], allow_code: bool) -> None:
    """Raises unless a variant's `serves`, `launch` and `checkpoint` go together."""
    if "launch" in own and "checkpoint" in own:
        raise document.error((*key, "launch"), "a server is launched, or is at its `checkpoint`. Keep one of them.")
    if "launch" in own and "serves" not in own:
        raise document.error((*key, "launch"), "add `serves`, with the variant or the file that this is to run.")
    if "launch" in own and not allow_code:
        raise document.error((*key, "launch"), "this runs a command. Pass --allow-code to permit that.")
    if "launch_timeout" in own and "launch" not in own:
        raise document.error((*key, "launch_timeout"), "this is for `launch`. Leave it out.")
    if "serves" in own and "launch" not in own and not is_url(own.get("checkpoint")):
        raise document.error((*key, "serves"), "add `launch` with the server's command, or `checkpoint` with its URL.")
