"""Generate the source of the kernel that runs a traced step, for one launch plan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from latentdrift.backend.gpu.perceptron import PerceptronSource
from latentdrift.backend.gpu.plan import LaunchPlan, round_up_to_power_of_two
from latentdrift.backend.gpu.records import get_record_size
from latentdrift.backend.gpu.statements import Phase, PhaseBuilder, Reduction, Statement, get_name
from latentdrift.backend.ir import Op, TracingError
from latentdrift.backend.program import Record, TracedStep

_KERNEL_HEADER = """\
@triton.jit(do_not_specialize=["batch_size", "reverse", "parameter_stride"])
def run_steps(
    inputs, outputs, carry, next_carry, parameters, weights, keys, step_numbers, lengths, workspace, partials, counter,
    batch_size, reverse, parameter_stride, weight_stride,
):
    DTYPE: tl.constexpr = tl.{dtype}
    TILE_SIZE: tl.constexpr = {plan.tile_size}
    CACHE: tl.constexpr = {cache_modifier!r}
    b, part = (tl.program_id(0) // {plan.program_count}).to(tl.int64), tl.program_id(0) % {plan.program_count}
    key, length, barrier_count = tl.load(keys + b).to(tl.uint64), tl.load(lengths + b), tl.zeros([], tl.int64)
    parameters += b * parameter_stride
    weights += b * weight_stride
    workspace += b * {workspace_size}
    partials += b * {partials_size}
    counter += b
"""


@dataclass
class _Scope:
    """The kernel's body, its loop over the steps, or an `if`."""

    header: Statement
    children: list[Phase | _Scope] = field(default_factory=list)
    declarations: list[int] = field(default_factory=list)  # Triton needs these defined before the scope


class KernelSource(NamedTuple):
    text: str
    workspace_size: int  # for each trajectory
    partials_size: int


class KernelGenerator:
    def __init__(
        self, step: TracedStep, perceptrons: Sequence[PerceptronSource], plan: LaunchPlan, has_libdevice: bool
    ) -> None:
        self.step, self.graph, self.perceptrons, self.plan = step, step.graph, perceptrons, plan
        self.builder = PhaseBuilder(step.graph, perceptrons, has_libdevice)
        self.body = self._build_scopes()
        self._phase_uses: dict[int, list[tuple[tuple[int, ...], int]]] = defaultdict(list)  # (scope path, phase id)
        self._scopes: dict[int, _Scope] = {}
        self._max_reduction_count = 1
        self._find_uses(self.body, ())
        self._spill_rows: dict[int, str] = {}
        self._place_values()

    def generate_source(self) -> KernelSource:
        lines = [
            f"{get_name(value)} = tl.full([], float('{number}'), DTYPE)"
            for value, number in self.graph.constants.items()
            if value in self._phase_uses
        ]
        lines += [line for perceptron in self.perceptrons for line in perceptron.generate_setup()]
        if self.plan.tile_count == 1:
            lines += self._generate_lanes("part")
        lines += self._generate_children(self.body)
        workspace_size = self.builder.workspace_row_count * self.graph.particle_count
        partials_size = 2 * self._max_reduction_count * self.plan.program_count
        header = _KERNEL_HEADER.format(
            dtype=str(self.graph.dtype).removeprefix("torch."),
            plan=self.plan,
            cache_modifier=".cg" if self.plan.program_count > 1 else "",  # L1 is not coherent between programs
            workspace_size=workspace_size,
            partials_size=partials_size,
        )
        return KernelSource(header + "".join(f"    {line}\n" for line in lines), workspace_size, partials_size)

    def _build_scopes(self) -> _Scope:
        step = self.step
        loop_lines = [
            "for step_index in range(length):",
            "row = tl.where(reverse != 0, length - 1 - step_index, step_index) * batch_size + b",
            "step_number = tl.load(step_numbers + row)",
        ]
        loop = _Scope(Statement(loop_lines), [self._copy_record(step.inputs, "inputs", "row", is_load=True)])
        open_scopes = [loop]
        for is_control, group in groupby(step.instructions, lambda instruction: instruction.op.is_control):
            instructions = list(group)
            if not is_control:
                open_scopes[-1].children += self.builder.build_phases(instructions)
                continue
            for op, _, operands, _ in instructions:
                if op is Op.IF:
                    scope = _Scope(Statement([f"if {get_name(operands[0])} != 0:", "pass"], (), operands))
                    open_scopes[-1].children.append(scope)
                    open_scopes.append(scope)
                elif op is Op.END_IF:
                    open_scopes.pop()
                elif op is Op.CALL:
                    raise TracingError("a Triton kernel cannot call Python")
        loop.children.append(self._copy_record(step.outputs, "outputs", "row", is_load=False))
        setup = self._copy_record(step.carry, "carry", "b", is_load=True)
        setup.shared += [
            Statement([f"{get_name(value)} = tl.load(parameters + {k})"], [value])
            for k, value in enumerate(step.parameter_values)
        ]
        setup.shared += [
            Statement([f"{get_name(key)} = tl.full([], float('nan'), DTYPE)"], [key]) for key in self.graph.cache_keys
        ]
        return _Scope(
            Statement([]), [setup, loop, self._copy_record(step.next_carry, "next_carry", "b", is_load=False)]
        )

    def _copy_record(self, record: Record, buffer: str, index: str, *, is_load: bool) -> Phase:
        particle_count = self.graph.particle_count
        base = f"{buffer} + {index} * {get_record_size(record, particle_count)}"

        def copy_value(value: int, offset: int | str, mask: str) -> Statement:
            if is_load:
                return Statement([f"{get_name(value)} = tl.load({base} + {offset}{mask})"], [value])
            return Statement([f"tl.store({base} + {offset}, {get_name(value)}{mask})"], (), [value])

        row_offsets = range(len(record.shared_values), get_record_size(record, particle_count), particle_count)
        return Phase(
            [copy_value(value, k, "" if is_load else ", part == 0") for k, value in enumerate(record.shared_values)],
            [
                copy_value(value, f"{offset} + lane", ", mask")
                for value, offset in zip(record.particle_values, row_offsets, strict=True)
            ],
        )

    def _find_uses(self, scope: _Scope, path: tuple[int, ...]) -> None:
        for child in scope.children:
            if isinstance(child, _Scope):
                values = list(child.header.operands)
            else:
                values = [
                    value
                    for statement in child.shared + child.per_particle
                    for value in (*statement.operands, *statement.results)
                ]
                values += [
                    value
                    for reduction in child.reductions
                    for value in (*reduction.operands, reduction.result)
                    if value is not None
                ]
                self._max_reduction_count = max(self._max_reduction_count, len(child.reductions))
            for value in dict.fromkeys(values):
                self._phase_uses[value].append((path, id(child)))
            if isinstance(child, _Scope):
                self._scopes[id(child)] = child
                self._find_uses(child, (*path, id(child)))

    def _place_values(self) -> None:
        """Decide which values are spilled to the workspace, and which are declared before the scope that sets them."""
        for value, uses in self._phase_uses.items():
            paths = [path for path, _ in uses]
            common_depth = sum(len(set(scope_ids)) == 1 for scope_ids in zip(*paths, strict=False))
            if self.graph.is_per_particle[value] and self.plan.tile_count > 1:
                if len(uses) > 1:
                    self._spill_rows[value] = self.builder.allocate_row()
            elif len(paths[0]) > common_depth and value not in self.graph.constants:
                self._scopes[paths[0][0 if value in self.graph.cached_values else common_depth]].declarations.append(
                    value
                )

    def _generate_children(self, scope: _Scope) -> Iterator[str]:
        for child in scope.children:
            if isinstance(child, Phase):
                yield from self._generate_phase(child)
                continue
            for value in child.declarations:
                yield f"{get_name(value)} = tl.zeros([{'TILE_SIZE' * self.graph.is_per_particle[value]}], DTYPE)"
            first_line, *other_lines = child.header.lines
            yield first_line
            yield from (f"    {line}" for line in (*other_lines, *self._generate_children(child)))

    def _generate_lanes(self, tile_index: str) -> list[str]:
        return [
            f"lane = ({tile_index}) * TILE_SIZE + tl.arange(0, TILE_SIZE)",
            f"mask = lane < {self.graph.particle_count}",
        ]

    def _generate_phase(self, phase: Phase) -> Iterator[str]:
        for statement in phase.shared:
            yield from statement.lines
        if self.plan.tile_count == 1:
            for statement in phase.per_particle:
                yield from statement.lines
            yield from (f"{r.name} = tl.{r.function}({r.term}, 0)" for r in phase.reductions)
        elif phase.per_particle or phase.reductions:
            yield from self._generate_tile_loop(phase)
        if self.plan.program_count > 1 and phase.reductions:
            yield from self._combine_partial_results(phase.reductions)
            return
        yield from (f"{r.name}_prefix = tl.zeros([], {r.dtype})" for r in phase.reductions if r.result is None)
        if phase.exchanges_particles:
            yield f"barrier_count = synchronise_programs(counter, barrier_count, {self.plan.program_count})"

    def _generate_tile_loop(self, phase: Phase) -> Iterator[str]:
        statements = list(phase.per_particle)
        for name, term, function, dtype, _, operands in phase.reductions:
            initial_value, update = (
                ("0", "{0} + {1}") if function == "sum" else ("-float('inf')", "tl.maximum({0}, {1})")
            )
            yield f"{name}_lanes = tl.full([TILE_SIZE], {initial_value}, {dtype})"
            statements.append(Statement([f"{name}_lanes = {update.format(f'{name}_lanes', term)}"], (), operands))
        lines, defined_values = self._generate_lanes(f"part * {self.plan.tile_count} + tile"), set[int]()
        for statement in statements:
            for value in dict.fromkeys(statement.operands):
                if value in self._spill_rows and value not in defined_values:
                    lines.append(f"{get_name(value)} = tl.load({self._spill_rows[value]} + lane, mask)")
            lines += statement.lines
            spilled_results = (value for value in statement.results if value in self._spill_rows)
            lines += [
                f"tl.store({self._spill_rows[value]} + lane, {get_name(value)}, mask)" for value in spilled_results
            ]
            defined_values.update(statement.operands, statement.results)
        yield f"for tile in range({self.plan.tile_count}):"
        yield from (f"    {line}" for line in lines)
        yield "tl.debug_barrier()"  # the next loop may assign the lanes to other threads
        yield from (f"{r.name} = tl.{r.function}({r.name}_lanes, 0)" for r in phase.reductions)

    def _combine_partial_results(self, reductions: Sequence[Reduction]) -> Iterator[str]:
        """Every program reduces all partial results in the same order, so all take the same branches."""
        program_count = self.plan.program_count
        parts = f"tl.arange(0, {round_up_to_power_of_two(program_count)})"
        # Two buffers alternate, since a fast program may store again while a slow one is still loading.
        yield f"partial_buffer = partials + barrier_count % 2 * {self._max_reduction_count * program_count}"
        for k, reduction in enumerate(reductions):
            yield f"tl.store(partial_buffer + {k * program_count} + part, {reduction.name}.to(tl.float64))"
        yield f"barrier_count = synchronise_programs(counter, barrier_count, {program_count})"
        for k, (name, _, function, dtype, *_) in enumerate(reductions):
            pointers, padding = (
                f"partial_buffer + {k * program_count} + {parts}",
                "0" if function == "sum" else "-float('inf')",
            )
            load = f"tl.load({pointers}, {parts} < {program_count}, {padding}, cache_modifier=CACHE)"
            yield f"{name}_parts = {load}.to({dtype})"
        for name, _, function, _, result, _ in reductions:
            yield f"{name} = tl.{function}({name}_parts, 0)"
            if result is None:
                yield f"{name}_prefix = tl.sum(tl.where({parts} < part, {name}_parts, 0), 0)"
