"""A thin layer over llvmlite's builder, so that generated loops read as loops and arithmetic as arithmetic.

A `Code` is a function being built, and a `Value` is a result computed in it. Their methods and operators compute
nothing themselves: each appends instructions to the function. For example, this generates a sum of words:

    total = code.variable(0)
    with code.loop(0, count) as index:
        total.add((address + index * WORD).load())
    code.leave(total.get())

Every generated function takes and returns 64-bit integers. An address may be held as an integer or as a pointer, and
offsets are in bytes either way. Hot loops use pointers, whose arithmetic LLVM folds into addressing modes.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from anygemm.generators.cpu.isa import InstructionSet
from anygemm.support.sizes import ceil_div

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
VOID = ir.VoidType()
WORD = 8  # bytes in each field of a record
CACHE_LINE = 64

Operand: TypeAlias = "Value | int | float"


def padded(byte_count: int) -> int:
    """Rounds a row's length in bytes up to an odd number of cache lines.

    Rows that lie this far apart do not compete for the same sets of a cache.
    """
    return (ceil_div(byte_count, CACHE_LINE) | 1) * CACHE_LINE


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def bits_of(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else {"half": 16, "float": 32, "double": 64}[str(element)]


def mangled(kind: ir.Type) -> str:
    """Returns a type as it is spelt in the name of an overloaded intrinsic, such as "v8f32"."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return f"{'i' if isinstance(kind, ir.IntType) else 'f'}{bits_of(kind)}"


class _Splat(ir.Constant):
    """A constant vector with the same value in every lane, which the IR's text spells only once."""

    def __init__(self, kind: ir.Type, scalar: ir.Constant) -> None:
        self.type, self.constant = kind, scalar

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def _operator(signed: str, unsigned: str = "", real: str = "", reflected: bool = False) -> Any:
    """Makes an operator for `Value` from the builder's methods for signed, unsigned and floating-point inputs."""

    def apply(self: "Value", other: Operand) -> "Value":
        """Calls an LLVM intrinsic whose inputs and result all have this value's type. This value is its first input."""
        name = real if self.is_real else signed if self.signed else unsigned or signed
        inputs = (self.ir, self.like(other).ir)
        return self.wrap(getattr(self.code.builder, name)(*(inputs[::-1] if reflected else inputs)))

    return apply


def _comparison(symbol: str) -> Any:
    """Makes a comparison for `Value`. As in Python, only != is true of a NaN."""

    def apply(self: "Value", other: Operand) -> "Value":
        builder = self.code.builder
        if self.is_real:
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.signed else builder.icmp_unsigned
        return Value(self.code, compare(symbol, self.ir, self.like(other).ir), signed=False)

    return apply


class Value:
    """A scalar or a vector in the function being built.

    A Python number that is combined with a value becomes a constant of the value's type. LLVM's integer types have no
    sign, so `signed` chooses between signed and unsigned instructions. Use `equals` and `differs` in place of == and
    !=.
    """

    __slots__ = ("code", "ir", "signed")

    def __init__(self, code: "Code", value: Any, signed: bool = True) -> None:
        self.code, self.ir, self.signed = code, value, signed

    @property
    def type(self) -> Any:
        return self.ir.type

    @property
    def element(self) -> Any:
        """The type of one lane, or the value's own type if it is a scalar."""
        return getattr(self.ir.type, "element", self.ir.type)

    @property
    def lanes(self) -> int:
        return self.ir.type.count

    @property
    def is_real(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def wrap(self, value: Any) -> "Value":
        """Returns an llvmlite value as a `Value` with this value's signedness."""
        return Value(self.code, value, self.signed)

    def like(self, other: Operand) -> "Value":
        """Returns a Python number as a constant of this value's type. A `Value` is returned unchanged."""
        return other if isinstance(other, Value) else self.wrap(self.code.constant(other, self.type).ir)

    def with_sign(self, signed: bool) -> "Value":
        return Value(self.code, self.ir, signed)

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until run time: use Code.when or Value.select")

    def __add__(self, other: Operand) -> "Value":
        if not isinstance(self.type, ir.PointerType):
            return self._add(other)
        return self.wrap(self.code.builder.gep(self.ir, [self.code.integer(other).ir], source_etype=I8))

    _add = __radd__ = _operator("add", real="fadd")
    __sub__, __rsub__ = _operator("sub", real="fsub"), _operator("sub", real="fsub", reflected=True)
    __mul__ = __rmul__ = _operator("mul", real="fmul")
    __truediv__, __rtruediv__ = _operator("sdiv", "udiv", "fdiv"), _operator("sdiv", "udiv", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # unsigned: only for counts, which are never negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return self.wrap(self.code.builder.fneg(self.ir)) if self.is_real else 0 - self

    def __abs__(self) -> "Value":
        return self.apply("fabs") if self.is_real else (self < 0).select(-self, self)

    def select(self, chosen: Operand, otherwise: Operand) -> "Value":
        """Gives `chosen` where this condition is true, and `otherwise` where it is false, without a branch."""
        model = next((each for each in (chosen, otherwise) if isinstance(each, Value)), self.code.integer(0))
        return model.wrap(self.code.builder.select(self.ir, model.like(chosen).ir, model.like(otherwise).ir))

    def at_most(self, limit: Operand) -> "Value":
        """Gives the lesser of this value and `limit`. If this value is NaN, so is the result."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> "Value":
        return (self < limit).select(limit, self)

    def apply(self, intrinsic: str, *others: Operand) -> "Value":
        """An LLVM intrinsic whose inputs and result all have this value's type."""
        name = f"llvm.{intrinsic}.{mangled(self.type)}"
        return self.wrap(self.code.intrinsic(name, self.type, self, *map(self.like, others)).ir)

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        """Gives self * factor + addend, fused only if the CPU has FMA. Elsewhere `llvm.fma` would be a library call."""
        if self.is_real and self.code.isa.has_fma:
            return self.apply("fma", factor, addend)
        return self * factor + addend

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        """Converts each lane with the named LLVM instruction."""
        kind = vector(element, self.lanes) if isinstance(self.type, ir.VectorType) else element
        return self.wrap(getattr(self.code.builder, instruction)(self.ir, kind))

    def resized(self, element: ir.Type) -> "Value":
        """Truncates an integer to the width of `element`, or extends it according to its signedness."""
        wider = "sext" if self.signed else "zext"
        return self.cast(wider if element.width > self.element.width else "trunc", element)

    def viewed(self, element: ir.Type) -> "Value":
        """Reinterprets a vector's bits as lanes of another type, which may change the number of lanes."""
        lanes = self.lanes * bits_of(self.element) // bits_of(element)
        return self.wrap(self.code.builder.bitcast(self.ir, vector(element, lanes)))

    def shuffle(self, lanes: Sequence[int], second: "Value | None" = None, parts: int = 1) -> "Value":
        """Makes a vector of the listed lanes. The lanes of `second` are numbered after this vector's own.

        With `parts`, each index picks a group of that many adjacent lanes, such as the two halves of a complex number.
        """
        picks = [ir.Constant(I32, lane * parts + part) for lane in lanes for part in range(parts)]
        other = self if second is None else second
        return self.wrap(
            self.code.builder.shuffle_vector(self.ir, other.ir, ir.Constant(vector(I32, len(picks)), picks))
        )

    def splat(self, lanes: int) -> "Value":
        """Broadcasts a scalar to every lane of a vector."""
        single = self.code.builder.insert_element(ir.Constant(vector(self.type, 1), None), self.ir, I32(0))
        return self.wrap(single).shuffle([0] * lanes)

    def opaque(self) -> "Value":
        """Returns the same 64-bit integer in a register, with its origin hidden from the optimiser."""
        return self.wrap(self.code.builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [self.ir], False))

    def pointer(self) -> "Value":
        return self if isinstance(self.type, ir.PointerType) else self.cast("inttoptr", POINTER)

    def load(self, kind: ir.Type = I64) -> "Value":
        return Value(self.code, self.code.builder.load(self.pointer().ir, typ=kind, align=1))

    def store(self, value: Operand) -> None:
        self.code.builder.store(self.code.integer(value).ir, self.pointer().ir, align=1)

    def prefetch(self, level: int = 1) -> None:
        """Prefetches the cache line at this address into L1, L2 or L3, as `level` says. A prefetch never faults."""
        # The flags mean: for reading; with a locality from 3 for L1 to 1 for L3; into the data cache.
        flags = (self.code.constant(flag, I32) for flag in (0, 4 - level, 1))
        self.code.intrinsic("llvm.prefetch.p0", VOID, self.pointer(), *flags)


def concatenate(pieces: Sequence[Value]) -> Value:
    """Joins vectors end to end. They must have equal lengths, and their number must be a power of two."""
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return pieces[0]


class Variable:
    """A value that loops and branches may change. It is generated as a stack slot, which LLVM moves to a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = initial.code.reserve(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._initial.wrap(self._slot.load(self._initial.type).ir)

    def set(self, value: Operand) -> None:
        self._slot.store(self._initial.like(value))

    def add(self, amount: Operand) -> None:
        self.set(self.get() + amount)


class Record:
    """A structure of 64-bit fields in memory, laid out in the order of the NamedTuple class `layout`.

    Reading an attribute generates a load of the field of that name.
    """

    def __init__(self, address: Value, layout: Any) -> None:
        self.address, self._fields = address, layout._fields

    def __getattr__(self, name: str) -> Value:
        return self.field(name).load()

    def field(self, name: str) -> Value:
        """Returns a pointer to the named field."""
        return self.address.pointer() + WORD * self._fields.index(name)

    def update(self, **values: Operand) -> None:
        for name, value in values.items():
            self.field(name).store(value)


class Code:
    """One function under construction. `parameters` holds the names of its parameters, separated by spaces.

    At the end of a `with` block on it, the function returns 0 unless it has already returned.
    """

    def __init__(self, module: ir.Module, isa: InstructionSet, name: str, parameters: str) -> None:
        names = parameters.split()
        self.module, self.isa = module, isa
        self.function = ir.Function(module, ir.FunctionType(I64, [I64] * len(names)), name)
        self.function.attributes.add("nounwind")
        for argument, label in zip(self.function.args, names, strict=True):
            argument.name = label
        self.arguments = [Value(self, argument) for argument in self.function.args]
        # All stack allocations go in the entry block, so that each happens once and LLVM can move it to a register.
        self._locals = ir.IRBuilder(self.function.append_basic_block("locals"))
        self.builder = ir.IRBuilder(self.function.append_basic_block("start"))
        self._locals.position_before(self._locals.branch(self.builder.block))

    def __enter__(self) -> "Code":
        return self

    def __exit__(self, *error: object) -> None:
        if not self.builder.block.is_terminated:
            self.leave()

    def leave(self, result: Operand = 0) -> None:
        """Generates a return from the function."""
        self.builder.ret(self.integer(result).ir)

    def constant(self, number: Any, kind: Any) -> Value:
        """Makes a constant of type `kind` from a number for all lanes, or from a list with one for each lane."""
        if isinstance(number, list):
            return Value(self, ir.Constant(kind, number))
        element = getattr(kind, "element", kind)
        scalar = ir.Constant(element, int(number) if isinstance(element, ir.IntType) else float(number))
        return Value(self, scalar if element is kind else _Splat(kind, scalar))

    def hidden_constant(self, number: int, kind: Any) -> Value:
        """Makes a constant that LLVM cannot simplify away, as it is loaded from a variable."""
        if not (held := self.module.globals.get(name := f"constant_{number}_{mangled(kind)}")):
            held = ir.GlobalVariable(self.module, kind, name)
            held.linkage, held.initializer = "internal", self.constant(number, kind).ir
        return Value(self, self.builder.load(held, typ=kind))

    def integer(self, number: Operand) -> Value:
        """Returns a Python number as a 64-bit constant. A `Value` is returned unchanged."""
        return number if isinstance(number, Value) else self.constant(number, I64)

    def variable(self, initial: Operand) -> Variable:
        return Variable(self.integer(initial))

    def reserve(self, kind: ir.Type) -> Value:
        """Allocates stack memory for one value of type `kind`, and returns a pointer to it."""
        slot = self._locals.alloca(kind)
        slot.type = POINTER
        return Value(self, slot)

    def room(self, byte_count: int) -> Value:
        """Allocates stack memory, and returns its address as an integer. `byte_count` must be a multiple of WORD."""
        return self.reserve(ir.ArrayType(I64, byte_count // WORD)).cast("ptrtoint", I64)

    def copy(self, target: Value, source: Value, byte_count: Operand) -> None:
        """Copies memory one word at a time. `byte_count` must be a multiple of WORD."""
        with self.loop(0, byte_count, WORD) as offset:
            (target + offset).store((source + offset).load())

    def record(self, layout: Any, **values: Operand) -> Record:
        """Allocates a `Record` on the stack, and sets the given fields. The others are uninitialised."""
        record = Record(self.room(WORD * len(layout._fields)), layout)
        record.update(**values)
        return record

    def intrinsic(self, name: str, result: ir.Type, *inputs: Value) -> Value:
        """Calls an LLVM intrinsic or an external function by name, declaring it on first use."""
        declared = self.module.globals.get(name)
        declared = declared or ir.Function(self.module, ir.FunctionType(result, [each.type for each in inputs]), name)
        return Value(self, self.builder.call(declared, [each.ir for each in inputs]))

    def call(self, target: "Code | Value", *inputs: Operand) -> Value:
        """Calls another function of this module, or the function at an address. The result is a 64-bit integer."""
        if isinstance(target, Code):
            callee = target.function
        else:
            callee = self.builder.inttoptr(target.ir, ir.FunctionType(I64, [I64] * len(inputs)).as_pointer())
        return Value(self, self.builder.call(callee, [self.integer(each).ir for each in inputs]))

    def keep_order(self, *values: Value) -> None:
        """Makes LLVM compute these vectors before any load that follows.

        If LLVM moved the later loads ahead, the code would need more registers than the CPU has.
        """
        register = "w" if self.isa.has("neon") else "v"  # the inline assembly constraint for a vector register
        for value in values:
            self.builder.asm(ir.FunctionType(VOID, [value.type]), "", f"{register},~{{memory}}", [value.ir], True)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        """Generates an `if`: the code generated in the `with` block runs only if the condition holds."""
        return self.builder.if_then(condition.ir)

    def rarely(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        """Generates an `if` as `when` does, but places its code out of the way of the code around it."""
        return self.builder.if_then(condition.ir, likely=False)

    def either(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        """Generates an `if` with an `else`. The `with` statement gives a context manager for each branch."""
        return self.builder.if_else(condition.ir)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Any]:
        """Generates an endless loop, and yields a function `only_while(condition)` that breaks out if that is false."""
        top, after = self.builder.append_basic_block("repeat"), self.builder.append_basic_block("done")

        def only_while(condition: Value) -> None:
            onward = self.builder.append_basic_block("onward")
            self.builder.cbranch(condition.ir, onward, after)
            self.builder.position_at_end(onward)

        self.builder.branch(top)
        self.builder.position_at_end(top)
        yield only_while
        self.builder.branch(top)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Generates `for index in range(start, stop, step)`, and yields the index. The step must be positive."""
        counter = self.variable(start)
        with self.when(counter.get() < stop), self.repeat() as only_while:
            index = counter.get()
            yield index
            counter.set(index + step)
            only_while(counter.get() < stop)

    def dispatch(self, key: Value, targets: dict[int, "Code"], *inputs: Operand) -> None:
        """Generates a switch that calls `targets[key]` with the inputs. A key that is not listed calls nothing."""
        after = self.builder.append_basic_block("dispatched")
        switch = self.builder.switch(key.ir, after)
        for number, target in targets.items():
            self.builder.position_at_end(self.builder.append_basic_block("case"))
            switch.add_case(I64(number), self.builder.block)
            self.call(target, *inputs)
            self.builder.branch(after)
        self.builder.position_at_end(after)
