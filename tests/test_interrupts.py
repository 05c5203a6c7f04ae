"""An interrupt must end the command even if it arrives while LLVM calls back into Python."""

import signal
import time

import llvmlite.binding as llvm
import pytest

from latentdrift.cli.interrupts import handle_interrupts


def compile_module_with_signal():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target_machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("define void @run() { ret void }"), target_machine)
    engine.set_object_cache(notify_func=lambda *_: signal.raise_signal(signal.SIGTERM))
    engine.finalize_object()
    for _ in range(500):
        time.sleep(0.01)


def test_signal_inside_a_compiler_callback_interrupts_after_it():
    with pytest.raises(KeyboardInterrupt), handle_interrupts():
        compile_module_with_signal()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
