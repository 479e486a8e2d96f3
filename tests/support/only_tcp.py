"""`python only_tcp.py PROGRAM ARGUMENTS` runs a program that can open no IPv6 socket and no UDP socket. Linux only.

Before any request, even one to 127.0.0.1, Chromium connects a UDP socket to a public DNS server to learn whether IPv6
has a route. No flag turns that off.
"""

import errno
import os
import socket
import sys

import pyseccomp as seccomp

_TYPE_WITHOUT_FLAGS = 0xF

rules, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.EAFNOSUPPORT)
datagrams = seccomp.Arg(1, seccomp.MASKED_EQ, _TYPE_WITHOUT_FLAGS, socket.SOCK_DGRAM)
rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.EQ, socket.AF_INET6))
rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.EQ, socket.AF_INET), datagrams)
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
