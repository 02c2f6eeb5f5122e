"""Drawing the variables that were summed out, from their conditional given a chain's values."""

import numpy as np

from ppl.compiler.program import Program
from ppl.engine import plan
from ppl.engine.chain import Chain
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Node, placeholder
from ppl.expressions.random import STREAM
from ppl.native.memory import Array, address_of, aligned
from ppl.native.random import new_stream
from ppl.runner.job import Job

LOG_PROBABILITY = placeholder("/log-probability of the restored values")


class Restorer:
    """One chain's last draw of those variables, in `arrays`, and `actions` that make the next.

    The draws have random streams of their own, one for the warm-up and one for after it. So neither the chain nor
    the kept draws depend on what is stored. `streams` and `actions` are by whether the chain is tuning.
    """

    def __init__(self, job: Job, chain: Chain) -> None:
        marginal, density = job.marginal, chain.replica.density
        self._nodes = {name: job.model.variables[name].node for name in marginal.draws}
        nodes = [*self._nodes.values(), LOG_PROBABILITY]
        self.buffer = aligned(sum(node.size for node in nodes))
        parts = np.split(self.buffer, np.cumsum([node.size for node in nodes]))
        self.arrays: dict[Node, Array] = {node: x.reshape(node.shape) for node, x in zip(nodes, parts)}

        def compiled() -> Program:
            drawn = density.space.express([*marginal.draws.values(), marginal.log_probability])
            return Program(vector=movement.concatenate([*map(movement.ravel, drawn)]))

        seeds = np.random.SeedSequence(chain.stream.tolist()).spawn(2)
        self.streams = [*map(new_stream, seeds)]
        program = density.cached("restoring", compiled)
        contexts = [chain.replica.bind(program, {STREAM: stream}) for stream in self.streams]
        self.actions = [plan.evaluate(context).at(self.buffer) for context in contexts]
        contexts[True](0, address_of(self.buffer))

    def values(self) -> dict[str, Array]:
        return {name: self.arrays[node].copy() for name, node in self._nodes.items()}
