"""Starts processes as a container would: under a seccomp filter that refuses some calls."""

import ctypes
import errno
import struct

_NEW_NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)  # flags of clone
# What Docker's default profile does about namespaces, without CAP_SYS_ADMIN.
NO_NAMESPACES = [(name, errno.EPERM, 0) for name in ("unshare", "setns", "mount", "umount2", "pivot_root")]
NO_NAMESPACES += [("clone3", errno.ENOSYS, 0), *(("clone", errno.EPERM, flag) for flag in _NEW_NAMESPACES)]
NO_LANDLOCK = [("landlock_create_ruleset", errno.ENOSYS, 0)]


def refusing(rules):
    """A `preexec_fn`. The filter is built here, so that the child only loads it."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(0x7FFF0000))
    for name, code, flag in rules:
        number, has_flag = library.seccomp_syscall_resolve_name(name.encode()), struct.pack("IIQQ", 0, 7, flag, flag)
        assert not library.seccomp_rule_add_array(context, 0x50000 | code, number, bool(flag), has_flag)

    def load():
        assert not library.seccomp_load(context)

    return load


def has_landlock():
    return ctypes.CDLL(None).syscall(444, None, 0, 1) > 0
