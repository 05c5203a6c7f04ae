"""Optimisation passes over IR instructions, for all compiled backends."""

from collections import Counter
from collections.abc import Iterable

from latentdrift.backend.ir import ONE, Instruction, IRGraph, Op


def eliminate_dead_code(instructions: list[Instruction], live_values: Iterable[int]) -> list[Instruction]:
    live = set(live_values)
    live_instructions = []
    for instruction in reversed(instructions):
        if not instruction.results or not live.isdisjoint(instruction.results):
            live_instructions.append(instruction)
            live.update(instruction.operands)
    return live_instructions[::-1]


def merge_sums(graph: IRGraph, instructions: list[Instruction]) -> list[Instruction]:
    """Inline each sum whose only use is as a term of another sum, which saves a pass over the particles."""
    use_counts = Counter(value for instruction in instructions for value in instruction.operands)
    pinned_values = {value for region in (*graph.regions, graph.cache_keys) for value in region}
    merged: dict[int, Instruction] = {}
    inlinable_indices: dict[int, int] = {}  # by result
    for index, instruction in enumerate(instructions):
        op, results, operands, _ = instruction
        if op.is_control:
            inlinable_indices.clear()
        elif op is Op.DOT:
            terms: list[int] = []
            for a, b in zip(operands[::2], operands[1::2], strict=True):
                is_inlined = a == ONE and b in inlinable_indices
                terms += merged.pop(inlinable_indices.pop(b)).operands if is_inlined else (a, b)
            instruction = Instruction(op, results, tuple(terms))
            if use_counts[results[0]] == 1 and results[0] not in pinned_values:
                inlinable_indices[results[0]] = index
        merged[index] = instruction
    return list(merged.values())


def coalesce_carry(graph: IRGraph, instructions: list[Instruction], carry_values: Iterable[int]) -> list[Instruction]:
    """Compute a value of the next carry in the carry's own storage, if the old contents are dead by then."""
    carry, pinned_values = (
        set(carry_values),
        {value for region in graph.regions for value in region} | graph.cached_values,
    )
    first_writes: dict[int, int] = {}
    last_reads: dict[int, int] = {}
    for index, (op, results, operands, _) in enumerate(instructions):
        # A sum reads a particle's operands before it writes the result, so it can work in place.
        last_reads.update(dict.fromkeys(operands, index - (op is Op.DOT)))
        first_writes.update(
            {value: -1 if op.is_collective else index for value in results if value not in first_writes}
        )
    targets: dict[int, int] = {}
    for instruction in instructions:
        if instruction.results and instruction.results[0] in carry and len(instruction.operands) == 2:
            target, source = instruction.results[0], instruction.operands[1]
            is_copy = instruction == Instruction.create_copy(source, target)
            is_free = source not in pinned_values and last_reads.get(target, -1) < first_writes.get(source, -1)
            if is_copy and is_free and graph.is_per_particle[source] and graph.is_per_particle[target]:
                targets.setdefault(source, target)

    def rename_values(values: tuple[int, ...]) -> tuple[int, ...]:
        return values if targets.keys().isdisjoint(values) else tuple(targets.get(value, value) for value in values)

    renamed = (
        item._replace(results=rename_values(item.results), operands=rename_values(item.operands))
        for item in instructions
    )
    return [item for item in renamed if not (item.op is Op.DOT and item.operands == (ONE, *item.results))]
