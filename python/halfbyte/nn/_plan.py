"""Asks the command line's planner which of a model's parameters get which format."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from halfbyte import _native
from halfbyte._encoding import Encoding, native_options, read_options
from halfbyte.nn._places import Kind, Place, kind_of, obstacle, outermost_models, places
from halfbyte.nn._weight import largest_magnitude


class Recipe:
    """The formats and options for a whole model. Each option applies to the formats it suits."""

    def __init__(
        self,
        format: str,
        skip: Iterable[str] | str,
        overrides: Mapping[str, str] | None,
        options: dict[str, Any],
    ) -> None:
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        if not all(isinstance(glob, str) for glob in self.skip):
            raise ValueError(f'skip is {skip!r}, but must list globs such as "down_proj"')
        self.overrides = _read_overrides(overrides)
        self.options = read_options(**options)
        self.native = _native.Recipe(
            str(format), native_options(self.options), self.skip, list(self.overrides.items())
        )
        self.encodings = {
            name: Encoding(name, **{key: self.options[key] for key in suited})
            for name, suited in self.native.formats()
        }
        self.main = self.encodings[str(format)]


@dataclass(frozen=True)
class Parameter:
    """What the planner is told of a place."""

    name: str
    plain_name: str
    shape: list[int]
    kind: Kind
    transposed: bool
    identity: int
    obstacle: str | None


@dataclass(eq=False)
class Target:
    """A parameter to quantize, with each of the places that are tied to it."""

    places: list[Place]
    encoding: Encoding
    is_table: bool = False

    @property
    def place(self) -> Place:
        return self.places[0]


@dataclass
class Plan:
    # The NVFP4 layers that engines fuse form a group, and any other target is one by itself.
    groups: list[list[Target]]
    quantized: list[str]
    skipped: dict[str, str]
    # Those of the skipped parameters that the user might expect to be quantized.
    surprises: list[str]


def plan(model: torch.nn.Module, recipe: Recipe, ties: Mapping[str, str] | None = None) -> Plan:
    """`ties` maps paths to those that transformers has yet to tie them to."""
    by_path = {place.path: place for place in places(model)}
    prefix, config = _only_config(model)
    parameters = [
        Parameter(
            name=path,
            plain_name=path.removeprefix(prefix).replace(".base_layer.", "."),
            shape=list(place.parameter.shape),
            kind=kind_of(model, place),
            transposed=place.is_transposed,
            identity=id(by_path.get((ties or {}).get(path, path), place).parameter),
            obstacle=obstacle(model, place),
        )
        for path, place in by_path.items()
    ]
    targets: dict[int, Target] = {}
    groups: dict[str | int, list[Target]] = defaultdict(list)
    kept: dict[str, _native.Keep] = {}
    for parameter, verdict in zip(parameters, recipe.native.plan(config, parameters), strict=True):
        if isinstance(verdict, _native.Keep):
            kept[parameter.name] = verdict
            continue
        if parameter.identity not in targets:
            targets[parameter.identity] = Target([], recipe.encodings[verdict.format])
            group = verdict.group if verdict.format == "nvfp4" else parameter.identity
            groups[group].append(targets[parameter.identity])
        target = targets[parameter.identity]
        target.places.append(by_path[parameter.name])
        target.is_table |= parameter.kind in ("embedding", "head")
    skipped = {path: verdict.reason for path, verdict in kept.items()}
    if not targets:
        reasons = "; ".join(dict.fromkeys(skipped.values())) or "it has no dense parameters"
        raise ValueError(f"no weight of the model can become {recipe.main.format}: {reasons}")
    quantized = [place.path for target in targets.values() for place in target.places]
    surprises = [path for path, verdict in kept.items() if verdict.is_surprising]
    return Plan(list(groups.values()), quantized, skipped, surprises)


def shared_magnitude(group: list[Target]) -> float:
    """What sets a group's global scale, or zero if each matrix sets its own."""
    return largest_magnitude(target.place.parameter for target in group) if len(group) > 1 else 0.0


def _only_config(model: torch.nn.Module) -> tuple[str, str | None]:
    """The prefix and the config of the transformers model inside, if there is just one."""
    owners = outermost_models(model)
    if len(owners) != 1:
        return "", None
    [(prefix, owner)] = owners.items()
    try:
        return prefix, owner.config.to_json_string()
    except TypeError:
        # The config holds an object of the user's own, so the names must tell what they can.
        return prefix, None


def _read_overrides(given: object) -> dict[str, str]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(isinstance(x, str) for x in [*given, *given.values()]):
        return dict(given)
    raise ValueError(
        f"overrides is {given!r}, but must map globs to formats, as in "
        '{"*.down_proj": "int6", "layers.0": "none"}'
    )
