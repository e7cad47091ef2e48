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


def _require(status: int, what: str) -> None:
    if status < 0:
        raise OSError(ctypes.get_errno(), f"{what} failed")


def hide_memory() -> None:
    """From other processes of the same user. Forks inherit it."""
    _require(_libc.prctl(_SET_DUMPABLE, 0, 0, 0, 0), "prctl")


def die_with_parent() -> None:
    _require(_libc.prctl(_SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0), "prctl")


def read_only(shown: list[str], hidden: list[str]) -> None:
    """By Landlock, this process and its forks can open only what is under `shown`, less `hidden`, and only to read."""
    ruleset = _libc.syscall(_CREATE_RULESET, struct.pack("Q", _ALL_RIGHTS), ctypes.c_size_t(8), 0)
    _require(ruleset, "Landlock, which needs Linux 5.13 and must be turned on,")

    def allow(path: str, rights: int) -> None:
        descriptor = os.open(path, os.O_PATH)
        _require(_libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0), f"allowing {path}")
        os.close(descriptor)

    def show(path: str) -> None:
        if path in hidden or os.path.islink(path) or not os.path.exists(path):
            return
        if not any(each.startswith(f"{path}/") for each in hidden):
            allow(path, _READ_FILE | _READ_FOLDER * os.path.isdir(path))
            return
        # A rule cannot have exceptions. Python lists the folders from which it imports.
        allow(path, _READ_FOLDER)
        for name in os.listdir(path):
            show(f"{path}/{name}")

    for path in shown:
        show(os.path.realpath(path))
    allow(os.devnull, _READ_FILE | _WRITE_FILE)
    _require(_libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    _require(_libc.syscall(_RESTRICT_SELF, ruleset, 0), "landlock_restrict_self")
    os.close(ruleset)


@cache
def _libseccomp() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def call_number(name: str) -> int:
    """Negative for a system call that this processor lacks."""
    return _libseccomp().seccomp_syscall_resolve_name(name.encode())


def compile_filter() -> bytes:
    """A seccomp filter. It is also the limit on processes, because the kernel's own exempts root."""
    rules = [(_ALLOW, name, 0, 0, 0) for name in _ALLOWED.split()] + [(_ALLOW, *rule) for rule in _ALLOWED_IF]
    rules += [(_FAIL_WITH | code, name, 0, 0, 0) for name, code in _REFUSED.items()]
    return _compile(rules, otherwise=_FAIL_WITH | errno.ENOSYS)


def _compile(rules: list[tuple[int, str, int, int, int]], otherwise: int) -> bytes:
    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(otherwise))
    for action, name, argument, mask, value in rules:
        if (number := call_number(name)) >= 0:
            condition = struct.pack("IIQQ", argument, _MASKED_EQUAL, mask, value)
            _require(library.seccomp_rule_add_array(context, action, number, bool(mask), condition), name)
    with open(os.memfd_create("filter"), "rb") as file:
        _require(library.seccomp_export_bpf(context, file.fileno()), "seccomp_export_bpf")
        file.seek(0)
        return file.read()


def _load(seccomp_filter: bytes, load: Callable[[bytes], int]) -> int:
    _require(_libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    instructions = ctypes.create_string_buffer(seccomp_filter)
    _require(status := load(struct.pack("HP", len(seccomp_filter) // 8, ctypes.addressof(instructions))), "seccomp")
    return status


def listen_for_threads() -> int:
    """From now on, a thread of this process or of a fork starts or ends only after an answer on this descriptor."""
    asking = _compile([(_ASK, "clone", 0, _CLONE_THREAD, _CLONE_THREAD), (_ASK, "exit", 0, 0, 0)], otherwise=_ALLOW)
    return _load(asking, partial(_libc.syscall, call_number("seccomp"), _SET_FILTER, _NEW_LISTENER))


def has_thread(process: int, thread: int) -> bool:
    return _libc.syscall(call_number("tgkill"), process, thread, 0) == 0


def _limit(kind: int, amount: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (amount if ceiling == resource.RLIM_INFINITY else min(amount, ceiling),) * 2)


def confine(seccomp_filter: bytes, memory_bytes: int, output_bytes: int, cpu_s: int = 2**31) -> None:
    _limit(resource.RLIMIT_AS, memory_bytes)
    _limit(resource.RLIMIT_STACK, memory_bytes)  # recursion is common in contest programs
    _limit(resource.RLIMIT_FSIZE, output_bytes)
    _limit(resource.RLIMIT_CPU, cpu_s)
    _limit(resource.RLIMIT_NOFILE, 64)
    _limit(resource.RLIMIT_CORE, 0)
    _require(_libc.capset(struct.pack("Ii", _CAPABILITIES_V3, 0), bytes(24)), "capset")  # containers run as root
    _load(seccomp_filter, lambda program: _libc.prctl(_SET_SECCOMP, 2, program, 0, 0))
