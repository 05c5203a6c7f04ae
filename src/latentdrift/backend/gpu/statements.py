"""Translate IR instructions to Triton statements, and group those of a basic block into phases.

A phase runs its shared statements, then its per-particle statements on every tile, then completes its reductions.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from latentdrift.backend.gpu.perceptron import PerceptronSource
from latentdrift.backend.ir import ONE, Instruction, IRGraph, Op, TracingError

_MAX_TERMS_PER_LINE = 16  # Triton's front end recurses once for each term
_EXPRESSIONS = {
    Op.DIVIDE: "{0} / {1}",
    Op.LESS: "({0} < {1}).to(DTYPE)",
    Op.EQUAL: "({0} == {1}).to(DTYPE)",
    Op.WHERE: "tl.where({0} != 0, {1}, {2})",
    Op.MAXIMUM: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    Op.MINIMUM: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    Op.SQRT: "tl.sqrt({0})",
    Op.EXP: "tl.exp({0})",
    Op.EXP_FLUSHED: "tl.exp({0})",
    Op.LOG: "tl.log({0})",
    Op.SIN: "tl.sin({0})",
    Op.COS: "tl.cos({0})",
    Op.TANH: "compute_tanh({0})",
    Op.SIGMOID: "1 / (1 + tl.exp(-{0}))",
    Op.FLOOR: "tl.floor({0})",
    Op.ERF: "tl.erf({0})",
    Op.PARTICLE_INDEX: "lane.to(DTYPE)",
}
_LIBDEVICE_EXPRESSIONS = {
    Op.LOG1P: "libdevice.log1p({0})",
    Op.EXPM1: "libdevice.expm1({0})",
    Op.LGAMMA: "libdevice.lgamma({0})",
    Op.ATAN2: "libdevice.atan2({0}, {1})",
    Op.POWER: "libdevice.pow({0}, {1})",
}


class Statement(NamedTuple):
    lines: Sequence[str]
    results: Sequence[int] = ()
    operands: Sequence[int] = ()


class Reduction(NamedTuple):
    name: str  # of the result; with several programs, `<name>_prefix` sums those of the earlier ones
    term: str
    function: str = "sum"  # or max
    dtype: str = "DTYPE"
    result: int | None = None
    operands: Sequence[int] = ()


@dataclass
class Phase:
    shared: list[Statement] = field(default_factory=list)
    per_particle: list[Statement] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    exchanges_particles: bool = False  # it writes or reads workspace rows across lanes, so a barrier must follow


def get_name(value: int) -> str:
    return f"v{value}"


class PhaseBuilder:
    """Each instruction goes in the earliest possible phase, so that independent reductions share a barrier."""

    def __init__(self, graph: IRGraph, perceptrons: Sequence[PerceptronSource], has_libdevice: bool) -> None:
        self.graph, self.perceptrons = graph, perceptrons
        self.expressions = _EXPRESSIONS | (_LIBDEVICE_EXPRESSIONS if has_libdevice else {})
        self.workspace_row_count = 0

    def allocate_row(self) -> str:
        """Return a pointer to one number for each particle."""
        self.workspace_row_count += 1
        return f"workspace + {(self.workspace_row_count - 1) * self.graph.particle_count}"

    def build_phases(self, instructions: Iterable[Instruction]) -> list[Phase]:
        phases: dict[int, Phase] = defaultdict(Phase)
        levels: dict[int, int] = defaultdict(int)  # the first phase in which each value is available
        free_levels: dict[int, int] = defaultdict(int)  # the first phase in which each value may be overwritten
        for instruction in instructions:
            op, results, operands, _ = instruction
            level = max([*(levels[operand] for operand in operands), *(free_levels[result] for result in results)])
            if op is Op.GATHER:
                level = self._add_gather(instruction, phases, levels[operands[0]], levels[operands[1]])
            elif op is Op.RESAMPLE:
                level = self._add_resampling(instruction, phases, level)
            elif op.is_collective:
                phases[level].reductions.append(_translate_reduction(instruction))
                level += 1
            else:
                statements = (
                    phases[level].per_particle if self.graph.is_per_particle[results[0]] else phases[level].shared
                )
                statements.append(Statement(self._translate_elementwise(instruction), results, operands))
            levels.update(dict.fromkeys(results, level))
            free_levels.update({operand: max(level, free_levels[operand]) for operand in operands})
        return [phases[level] for level in sorted(phases)]

    def _translate_elementwise(self, instruction: Instruction) -> list[str]:
        op, results, operands, attributes = instruction
        result_names, operand_names = [*map(get_name, results)], [*map(get_name, operands)]
        name, is_per_particle = result_names[0], self.graph.is_per_particle[results[0]]
        if op is Op.DOT:
            pairs = zip(operands[::2], operands[1::2], strict=True)
            terms = [get_name(b) if a == ONE else f"{get_name(a)} * {get_name(b)}" for a, b in pairs]
            lines = []
            while len(terms) > _MAX_TERMS_PER_LINE:
                lines.append(f"{name}_part{len(terms)} = {' + '.join(terms[:_MAX_TERMS_PER_LINE])}")
                terms = [f"{name}_part{len(terms)}", *terms[_MAX_TERMS_PER_LINE:]]
            is_broadcast = is_per_particle and not any(self.graph.is_per_particle[value] for value in operands)
            total = " + ".join(terms)
            return [*lines, f"{name} = tl.full([TILE_SIZE], {total}, DTYPE)" if is_broadcast else f"{name} = {total}"]
        if op is Op.NORMAL:
            lane, (stream, pair_index) = "lane" if is_per_particle else "tl.zeros([], tl.int32)", attributes
            sample = f"draw_normal_pair(key, step_number, {lane}, {stream:d}, {pair_index}, DTYPE)"
            return [f"{', '.join(result_names)} = {sample}"]
        if op is Op.PERCEPTRON:
            return self.perceptrons[attributes[0]].generate_evaluation(result_names, operand_names)
        if op not in self.expressions:
            raise TracingError(f"Triton's interpreter has no {op.name.lower()}")
        return [f"{name} = {self.expressions[op].format(*operand_names)}"]

    def _add_gather(
        self, instruction: Instruction, phases: dict[int, Phase], source_level: int, index_level: int
    ) -> int:
        (result,), (source, index), row = instruction.results, instruction.operands, self.allocate_row()
        level = max(source_level + 1, index_level)
        store = f"tl.store({row} + lane, {get_name(source)}, mask)"
        load = f"{get_name(result)} = tl.load({row} + {get_name(index)}.to(tl.int32), mask, 0, cache_modifier=CACHE)"
        phases[source_level].per_particle.append(Statement([store], (), [source]))
        phases[level].per_particle.append(Statement([load], [result], [index]))
        phases[source_level].exchanges_particles = phases[level].exchanges_particles = True
        return level

    def _add_resampling(self, instruction: Instruction, phases: dict[int, Phase], level: int) -> int:
        """Sum the weights, store where each particle's offspring end, and search those ends."""
        weights, particle_count, row = instruction.operands[0], self.graph.particle_count, self.allocate_row()
        ancestors, is_repeat = map(get_name, instruction.results)
        total, term = f"{ancestors}_total", f"tl.where(mask, {get_name(weights)}, 0).to(tl.float64)"
        phases[level].reductions.append(Reduction(total, term, dtype="tl.float64", operands=[weights]))
        cumulative, offset = f"{total}_prefix + tl.cumsum({term}, 0)", "draw_resampling_offset(key, step_number)"
        position = f"({cumulative}) * ({particle_count} / {total}) + {offset}"
        search_arguments = f"{row}, lane, {particle_count}, {particle_count.bit_length()}, CACHE"
        scan = [
            f"tl.store({row} + lane, ({position}).to(tl.int32).to(DTYPE), mask)",
            f"{total}_prefix += tl.sum({term}, 0)",
        ]
        search = [
            f"{ancestors}_index, {is_repeat}_flag = find_ancestors({search_arguments})",
            f"{ancestors}, {is_repeat} = {ancestors}_index.to(DTYPE), {is_repeat}_flag.to(DTYPE)",
        ]
        phases[level + 1].per_particle.append(Statement(scan, (), [weights]))
        phases[level + 2].per_particle.append(Statement(search, instruction.results))
        phases[level + 1].exchanges_particles = phases[level + 2].exchanges_particles = True
        return level + 2


def _translate_reduction(instruction: Instruction) -> Reduction:
    op, (result,), operands, _ = instruction
    first, *factors = map(get_name, operands)
    if op is Op.REDUCE_MAXIMUM:
        return Reduction(get_name(result), f"tl.where(mask, {first}, -float('inf'))", "max", "DTYPE", result, operands)
    term = f"tl.where(mask & ({first} != 0), {' * '.join([first, *factors])}, 0)"
    return Reduction(get_name(result), term, "sum", "DTYPE", result, operands)
