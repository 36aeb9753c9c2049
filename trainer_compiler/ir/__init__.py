"""The Graph: what is computed, as an ordered list of typed nodes."""

from trainer_compiler.ir.builder import Builder
from trainer_compiler.ir.graph import Graph, Node, Value
from trainer_compiler.ir.operator import Component, Gradients, Operator, Whole, Window
from trainer_compiler.ir.scope import Scope
from trainer_compiler.ir.types import GraphError, Type, require, wide

__all__ = [
    "Builder",
    "Component",
    "Gradients",
    "Graph",
    "GraphError",
    "Node",
    "Operator",
    "Scope",
    "Type",
    "Value",
    "Whole",
    "Window",
    "require",
    "wide",
]
