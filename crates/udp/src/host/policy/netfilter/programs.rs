//! Finds BPF programs on netfilter's hooks, as `nft list hooks` does.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::packet::{IPV4, IPV6};
use crate::host::{
    netlink::{Attributes, Netlink},
    policy::{Ruling, Rulings, reader::Reader},
};

const GET_HOOK: u16 = 0x0c00;
/// The length of `nfgenmsg`, which starts with the family.
const HEADER: usize = 4;
const HOOK_HOOKNUM: u16 = 1;
const HOOK_CHAIN_INFO: u16 = 6;
const INFO_TYPE: u16 = 2;
const TYPE_BPF: u32 = 2;

/// A kernel that cannot list its hooks would start `modprobe` each time that it was asked.
static CANNOT_LIST: AtomicBool = AtomicBool::new(false);

pub(crate) fn rulings(reader: &Arc<Reader>) -> io::Result<Rulings> {
    let mut rulings = Rulings::default();
    if CANNOT_LIST.load(Relaxed) {
        return Ok(rulings);
    }
    let inbound = [libc::NF_INET_PRE_ROUTING, libc::NF_INET_LOCAL_IN];
    let outbound = [libc::NF_INET_LOCAL_OUT, libc::NF_INET_POST_ROUTING];
    for (hooks, ruling) in [(inbound, &mut rulings.inbound), (outbound, &mut rulings.outbound)] {
        match has_program(reader, hooks) {
            Ok(true) => *ruling = Ruling::kernel("a netfilter program"),
            Ok(false) => {}
            Err(error) if super::nftables::is_absent(&error) => CANNOT_LIST.store(true, Relaxed),
            Err(error) => return Err(error),
        }
    }
    Ok(rulings)
}

fn has_program(reader: &Arc<Reader>, hooks: [i32; 2]) -> io::Result<bool> {
    let mut found = false;
    for family in [IPV4, IPV6] {
        for hook in hooks {
            let netlink = Netlink::privileged(NETLINK_NETFILTER, reader)?;
            let attributes = [(HOOK_HOOKNUM, &hook.to_be_bytes()[..])];
            netlink.dump_first(usize::MAX, GET_HOOK, &[family, 0, 0, 0], &attributes, |entry| {
                let owner = Attributes::after(HEADER, entry).nested(HOOK_CHAIN_INFO);
                found |= owner.be32(INFO_TYPE) == Some(TYPE_BPF);
            })?;
        }
    }
    Ok(found)
}
