"""A list of primitives, and passes over it. The Paddle and Caffe2 front ends build on it; it is not public."""

from adapter.graph.builder import Graph
from adapter.graph.program import Program
from adapter.graph.steps import Value

__all__ = ["Graph", "Program", "Value"]
