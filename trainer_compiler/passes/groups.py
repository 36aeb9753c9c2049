"""Lays each group of weights out in one flat buffer, which is what ranks shard and exchange."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer_compiler.ir import Scope
from trainer_compiler.models import Parameter
from trainer_compiler.models.policy import Policy
from trainer_compiler.ops.launch.implementation import round_up

# In elements: every weight and every shard starts on 256 bytes in bf16.
ALIGNMENT = 128


@dataclass(frozen=True)
class Group:
    name: str
    starts: dict[Parameter, int]  # in order; the weights that decay come first
    size: int  # padded so that the ranks divide it
    decayed: int  # how many elements, from the start, take weight decay
    policy: Policy

    @property
    def scope(self) -> Scope:
        return next(iter(self.starts)).scope

    @property
    def weights_name(self) -> str:
        """The graph input that holds the weights."""
        return f"{self.policy.state[0]}/{self.name}"

    @property
    def scale_name(self) -> str:
        """The graph input that holds the E4M3 scales of frozen weights."""
        return f"{self.weights_name}/scale"

    @property
    def experts(self) -> int:
        """How many experts it has a scale for each of, in E4M3. A group with one scale in all gives 1."""
        return _scaled_experts(next(iter(self.starts)))

    def shards(self, ranks: int) -> int:
        return ranks if self.policy.sharded else 1

    def slots(self) -> Iterator[tuple[Parameter | None, tuple[int, ...]]]:
        """The shapes that fill the buffer end to end. Padding has no parameter."""
        ends = [*list(self.starts.values())[1:], self.size]
        for (parameter, start), end in zip(self.starts.items(), ends, strict=True):
            yield parameter, parameter.value.shape
            if padding := end - start - parameter.value.type.size:
                yield None, (padding,)


def lay_out_groups(parameters: Sequence[Parameter], ranks: int) -> list[Group]:
    """Gives a block a group for each policy and each stack of experts in fp8, numbered from the second."""
    members: dict[tuple[str, Policy, Parameter | None], list[Parameter]] = {}
    for parameter in parameters:
        alone = parameter if _scaled_experts(parameter) > 1 else None
        members.setdefault((parameter.scope.block, parameter.policy, alone), []).append(parameter)
    groups, count = [], Counter[str]()
    for (name, policy, _), group in members.items():
        count[name] += 1
        numbered = name if count[name] == 1 else f"{name}#{count[name]}"
        groups.append(_lay_out(numbered, group, ranks if policy.sharded else 1))
    return groups


def _scaled_experts(parameter: Parameter) -> int:
    tensor = parameter.rows[0].source
    return tensor.shape[0] if tensor.tag == "experts" and parameter.policy.fp8 else 1


def _lay_out(name: str, parameters: Sequence[Parameter], ranks: int) -> Group:
    starts, end, decayed = {}, 0, 0
    for parameter in sorted(parameters, key=lambda parameter: not parameter.decays):
        starts[parameter] = end
        end += round_up(parameter.value.type.size, ALIGNMENT)
        if parameter.decays:
            decayed = end
    return Group(name, starts, round_up(end, ALIGNMENT * ranks), decayed, parameters[0].policy)
