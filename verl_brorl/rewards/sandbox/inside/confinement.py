"""What a runner and its judge may do: compute, start threads, read files, and use the descriptors that they have.

No allowed call reaches another process, makes a socket, or changes a file or its metadata. So the filter needs no
namespace, and only what can be read is left to bubblewrap or Landlock.
"""

import ctypes
import errno
import os
import resource
import signal
import struct
from collections.abc import Callable
from functools import cache, partial

_ALLOWED = """
    read write readv writev pread64 pwrite64 lseek ftruncate close dup dup2 dup3 poll ppoll select pselect6
    stat fstat lstat newfstatat statx access faccessat faccessat2 getdents64 getcwd recvmsg wait4
    mmap munmap mremap mprotect madvise brk futex set_robust_list rseq sched_yield sched_getaffinity exit exit_group
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall setitimer alarm getrlimit setrlimit
    getpid gettid getuid geteuid getgid getegid getrandom uname sysinfo getrusage times
    time gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep
"""
_CLONE_THREAD, _WRITING = 0x10000, os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Calls that are allowed if one argument, under a mask, has one value.
_ALLOWED_IF = [
    ("clone", 0, _CLONE_THREAD, _CLONE_THREAD),
    ("open", 1, _WRITING, 0),
    ("openat", 2, _WRITING, 0),
    ("prlimit64", 0, 0xFFFFFFFF, 0),
    # To copy a descriptor, and for its flags. Other commands send signals, and take locks and leases.
    *(("fcntl", 1, 0xFFFFFFFF, command) for command in (0, 1, 2, 3, 4, 1030)),
]
# With what Python takes for "no terminal" and "no link". Landlock would let a program read any link's target.
_REFUSED = {"ioctl": errno.ENOTTY, "readlink": errno.EINVAL, "readlinkat": errno.EINVAL}
_ALLOW, _ASK, _FAIL_WITH, _MASKED_EQUAL = 0x7FFF0000, 0x7FC00000, 0x50000, 7  # from seccomp.h
_SET_FILTER, _NEW_LISTENER = 1, 8
_SET_DEATH_SIGNAL, _SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVILEGES = 1, 4, 22, 38  # from prctl.h
_CAPABILITIES_V3 = 0x20080522
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's calls, on every processor
# From landlock.h. Its first version is enough, since the filter refuses all that later ones added.
_WRITE_FILE, _READ_FILE, _READ_FOLDER, _ALL_RIGHTS = 2, 4, 8, 2**13 - 1
_libc = ctypes.CDLL(None, use_errno=True)


def _check_status(status: int, what: str) -> None:
    """Raises `OSError` if a C call has returned a negative status."""
    if status < 0:
        raise OSError(ctypes.get_errno(), f"{what} failed")


def hide_memory() -> None:
    """Hides this process's memory from other processes of the same user. Forks inherit that."""
    _check_status(_libc.prctl(_SET_DUMPABLE, 0, 0, 0, 0), "prctl")


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    _check_status(_libc.prctl(_SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0), "prctl")


def read_only(shown: list[str], hidden: list[str]) -> None:
    """Restricts this process and its forks, by Landlock, to reading what is under `shown` and not under `hidden`."""
    ruleset = _libc.syscall(_CREATE_RULESET, struct.pack("Q", _ALL_RIGHTS), ctypes.c_size_t(8), 0)
    _check_status(ruleset, "Landlock, which needs Linux 5.13 and must be turned on,")

    def allow(path: str, rights: int) -> None:
        descriptor = os.open(path, os.O_PATH)
        _check_status(
            _libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0), f"allowing {path}"
        )
        os.close(descriptor)

    def show(path: str) -> None:
        if path in hidden or os.path.islink(path) or not os.path.exists(path):
            return
        if not any(each.startswith(f"{path}/") for each in hidden):
            allow(path, _READ_FILE | _READ_FOLDER if os.path.isdir(path) else _READ_FILE)
            return
        # A rule cannot have exceptions. Python lists the folders from which it imports.
        allow(path, _READ_FOLDER)
        for name in os.listdir(path):
            show(f"{path}/{name}")

    for path in shown:
        show(os.path.realpath(path))
    allow(os.devnull, _READ_FILE | _WRITE_FILE)
    _check_status(_libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    _check_status(_libc.syscall(_RESTRICT_SELF, ruleset, 0), "landlock_restrict_self")
    os.close(ruleset)


@cache
def _libseccomp() -> ctypes.CDLL:
    """Loads libseccomp."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def call_number(name: str) -> int:
    """Returns the number of a system call, which is negative if this processor lacks it."""
    return _libseccomp().seccomp_syscall_resolve_name(name.encode())


def compile_filter() -> bytes:
    """Returns the seccomp filter that allows only harmless system calls.

    It is also the limit on processes, because the kernel's own exempts root.
    """
    rules = [(_ALLOW, name, 0, 0, 0) for name in _ALLOWED.split()] + [(_ALLOW, *rule) for rule in _ALLOWED_IF]
    rules += [(_FAIL_WITH | code, name, 0, 0, 0) for name, code in _REFUSED.items()]
    return _compile_rules(rules, otherwise=_FAIL_WITH | errno.ENOSYS)


def _compile_rules(rules: list[tuple[int, str, int, int, int]], otherwise: int) -> bytes:
    """Compiles seccomp rules to a BPF program, which takes the action `otherwise` for any other call."""
    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(otherwise))
    for action, name, argument, mask, value in rules:
        if (number := call_number(name)) >= 0:
            condition = struct.pack("IIQQ", argument, _MASKED_EQUAL, mask, value)
            _check_status(library.seccomp_rule_add_array(context, action, number, bool(mask), condition), name)
    with open(os.memfd_create("filter"), "rb") as file:
        _check_status(library.seccomp_export_bpf(context, file.fileno()), "seccomp_export_bpf")
        file.seek(0)
        return file.read()


def _install_filter(seccomp_filter: bytes, load: Callable[[bytes], int]) -> int:
    """Installs the seccomp filter in this process through the system call `load`, and returns that call's result."""
    _check_status(_libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    instructions = ctypes.create_string_buffer(seccomp_filter)
    _check_status(
        status := load(struct.pack("HP", len(seccomp_filter) // 8, ctypes.addressof(instructions))), "seccomp"
    )
    return status


def listen_for_threads() -> int:
    """Returns a descriptor on which each start or end of a thread, here or in a fork, must from now on be approved."""
    asking = _compile_rules(
        [(_ASK, "clone", 0, _CLONE_THREAD, _CLONE_THREAD), (_ASK, "exit", 0, 0, 0)], otherwise=_ALLOW
    )
    return _install_filter(asking, partial(_libc.syscall, call_number("seccomp"), _SET_FILTER, _NEW_LISTENER))


def has_thread(process: int, thread: int) -> bool:
    """Returns whether the process has a living thread with this id."""
    return _libc.syscall(call_number("tgkill"), process, thread, 0) == 0


def _set_rlimit(kind: int, amount: int) -> None:
    """Sets a soft and hard resource limit to `amount`, or to the present hard limit if that is lower."""
    ceiling = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (amount if ceiling == resource.RLIM_INFINITY else min(amount, ceiling),) * 2)


def confine(seccomp_filter: bytes, memory_bytes: int, output_bytes: int, cpu_s: int = 2**31) -> None:
    """Limits this process's memory, output and CPU time, drops its capabilities, and installs the seccomp filter."""
    _set_rlimit(resource.RLIMIT_AS, memory_bytes)
    _set_rlimit(resource.RLIMIT_STACK, memory_bytes)  # recursion is common in contest programs
    _set_rlimit(resource.RLIMIT_FSIZE, output_bytes)
    _set_rlimit(resource.RLIMIT_CPU, cpu_s)
    _set_rlimit(resource.RLIMIT_NOFILE, 64)
    _set_rlimit(resource.RLIMIT_CORE, 0)
    _check_status(_libc.capset(struct.pack("Ii", _CAPABILITIES_V3, 0), bytes(24)), "capset")  # containers run as root
    _install_filter(seccomp_filter, lambda program: _libc.prctl(_SET_SECCOMP, 2, program, 0, 0))
