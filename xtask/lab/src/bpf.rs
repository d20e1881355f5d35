//! Tiny BPF programs that stand in for a host's own, on tcx, netfilter and cgroup hooks.

use std::os::fd::{AsRawFd, OwnedFd};

use crate::{host::Host, sys};

const PROGRAM_SCHED_CLS: u32 = 3;
const PROGRAM_CGROUP_SKB: u32 = 8;
const PROGRAM_CGROUP_SOCK_ADDR: u32 = 18;
const PROGRAM_NETFILTER: u32 = 32;
const ATTACH_CGROUP_INGRESS: u32 = 0;
const ATTACH_CGROUP_EGRESS: u32 = 1;
const ATTACH_UDP4_SENDMSG: u32 = 14;
const ATTACH_UDP4_RECVMSG: u32 = 19;
const ATTACH_NETFILTER: u32 = 45;
const ATTACH_TCX_INGRESS: u32 = 46;
const ATTACH_TCX_EGRESS: u32 = 47;

const TC_PASS: i32 = 0;
const TC_DROP: i32 = 2;
const NETFILTER_DROP: i32 = 0;
const CGROUP_PASS: i32 = 1;
const CGROUP_DROP: i32 = 0;

/// The direction of the packets that a program judges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// Packets that arrive.
    Ingress,
    /// Packets that leave.
    Egress,
}

/// A program stays attached until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct BpfLink {
    _link: OwnedFd,
}

impl Host {
    /// Attaches a tcx program to a device, which drops every frame of more than `longest` bytes.
    pub fn drop_with_tcx(&self, device: &str, hook: Hook, longest: u16) -> BpfLink {
        let index = self.run(&format!("cat /sys/class/net/{device}/ifindex"));
        let index = index.trim().parse().expect("an index is a number");
        let attach_type = match hook {
            Hook::Ingress => ATTACH_TCX_INGRESS,
            Hook::Egress => ATTACH_TCX_EGRESS,
        };
        let program = drop_longer_than(longest, TC_PASS, TC_DROP);
        self.within(|| attach(PROGRAM_SCHED_CLS, attach_type, index, &program))
    }

    /// Attaches a program to netfilter's input or output hook, which drops every IPv4 packet.
    pub fn drop_with_netfilter_program(&self, hook: Hook) -> BpfLink {
        const IPV4: u32 = 2;
        const PRIORITY: u32 = 5;
        let number = match hook {
            Hook::Ingress => 1,
            Hook::Egress => 3,
        };
        let program = [instruction(SET, 0, 0, 0, NETFILTER_DROP), instruction(EXIT, 0, 0, 0, 0)];
        let details = [IPV4, number, PRIORITY];
        let link = self
            .within(|| sys::attach_bpf(PROGRAM_NETFILTER, ATTACH_NETFILTER, 0, details, &program));
        BpfLink { _link: link.expect("cannot attach a netfilter program") }
    }
}

pub(crate) fn drop_in_cgroup(cgroup: &impl AsRawFd, hook: Hook, longest: u16) -> BpfLink {
    let attach_type = match hook {
        Hook::Ingress => ATTACH_CGROUP_INGRESS,
        Hook::Egress => ATTACH_CGROUP_EGRESS,
    };
    let program = drop_longer_than(longest, CGROUP_PASS, CGROUP_DROP);
    attach(PROGRAM_CGROUP_SKB, attach_type, cgroup.as_raw_fd() as u32, &program)
}

pub(crate) fn map_port_in_cgroup(cgroup: &impl AsRawFd, service: u16, real: u16) -> [BpfLink; 2] {
    let hooks = [(ATTACH_UDP4_SENDMSG, service, real), (ATTACH_UDP4_RECVMSG, real, service)];
    hooks.map(|(attach_type, from, to)| {
        let program = replace_port(from, to);
        attach(PROGRAM_CGROUP_SOCK_ADDR, attach_type, cgroup.as_raw_fd() as u32, &program)
    })
}

fn attach(kind: u32, attach_type: u32, target: u32, program: &[u64]) -> BpfLink {
    let link = sys::attach_bpf(kind, attach_type, target, [0; 3], program);
    BpfLink { _link: link.expect("cannot attach a BPF program") }
}

// The opcodes are those of RFC 9669. Register 1 holds the context, and register 0 the verdict.
const LOAD_WORD: u8 = 0x61;
const STORE_WORD: u8 = 0x63;
const SET: u8 = 0xb7;
const JUMP_IF_AT_MOST: u8 = 0xb5;
const JUMP_IF_OTHER: u8 = 0x55;
const EXIT: u8 = 0x95;

fn drop_longer_than(longest: u16, pass: i32, drop: i32) -> [u64; 5] {
    const LENGTH_FIELD: u16 = 0;
    [
        instruction(SET, 0, 0, 0, pass),
        instruction(LOAD_WORD, 2, 1, LENGTH_FIELD, 0),
        instruction(JUMP_IF_AT_MOST, 2, 0, 1, longest.into()),
        instruction(SET, 0, 0, 0, drop),
        instruction(EXIT, 0, 0, 0, 0),
    ]
}

fn replace_port(from: u16, to: u16) -> [u64; 6] {
    const PORT_FIELD: u16 = 24;
    [
        instruction(SET, 0, 0, 0, CGROUP_PASS),
        instruction(LOAD_WORD, 2, 1, PORT_FIELD, 0),
        instruction(JUMP_IF_OTHER, 2, 0, 2, from.to_be().into()),
        instruction(SET, 2, 0, 0, to.to_be().into()),
        instruction(STORE_WORD, 1, 2, PORT_FIELD, 0),
        instruction(EXIT, 0, 0, 0, 0),
    ]
}

fn instruction(opcode: u8, destination: u8, source: u8, offset: u16, immediate: i32) -> u64 {
    u64::from(opcode)
        | u64::from(source << 4 | destination) << 8
        | u64::from(offset) << 16
        | u64::from(immediate as u32) << 32
}
