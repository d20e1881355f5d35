//! Reads nftables' chains, their rules, and the sets that those refer to.
//!
//! The names of the constants are those of `linux/netfilter/nf_tables.h`, without `NFTA_`.

mod expressions;
mod sets;

use std::{collections::HashMap, io, sync::Arc};

use expressions::Table;
use netlink_sys::protocols::NETLINK_NETFILTER;
use sets::Sets;

use super::{
    packet::{INET, IPV4, IPV6, NETDEV},
    ruleset::{Chain, ChainKind, Hook, Ruleset},
};
use crate::host::{
    netlink::{Attributes, Netlink},
    policy::Reader,
};

const GET_CHAIN: u16 = 0x0a04;
const GET_RULE: u16 = 0x0a07;
const GET_GENERATION: u16 = 0x0a10;

/// The length of `nfgenmsg`, which starts with the family.
const HEADER: usize = 4;
/// The first attribute of every object.
const TABLE: u16 = 1;
const GEN_ID: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_HOOKNUM: u16 = 1;
const HOOK_DEV: u16 = 3;
const HOOK_DEVS: u16 = 4;
const DEVICE_NAME: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;

/// The family and the name of a table, and the name of a chain or a set in it.
type Name = (u8, String, String);

pub(super) fn read(reader: &Arc<Reader>) -> io::Result<Ruleset> {
    let generation = |netlink: &mut Netlink| {
        let reply = netlink.get(GET_GENERATION, &[0; HEADER], &[])?;
        io::Result::Ok(Attributes::after(HEADER, &reply).be32(GEN_ID))
    };
    let opened = open(reader).and_then(|mut netlink| Ok((generation(&mut netlink)?, netlink)));
    let (mut before, mut netlink) = match opened {
        Err(error) if is_absent(&error) => return Ok(Ruleset::default()),
        opened => opened?,
    };
    // The objects come in several dumps, which belong together only if nothing changed meanwhile.
    for _ in 0..5 {
        let ruleset = read_objects(&mut netlink, reader);
        let after = generation(&mut netlink)?;
        if std::mem::replace(&mut before, after) == after {
            return ruleset;
        }
    }
    Err(io::Error::other("the rules kept changing while they were read"))
}

#[cfg(any(test, feature = "fuzzing"))]
pub(super) fn parse_as_one_chain(bytes: &[u8]) -> Ruleset {
    let chains = HashMap::new();
    let mut sets = Sets::none();
    let mut table = Table { family: INET, name: "", chains: &chains, sets: &mut sets };
    let rules = table.parse_rule(Attributes::after(0, bytes)).unwrap_or_default();
    let kind = ChainKind::Filter;
    let hook = Hook { family: INET, number: 0, devices: Vec::new(), kind, policy_drops: false };
    _ = parse_hook(INET, Attributes::after(0, bytes));
    Ruleset { chains: vec![Chain { hook: Some(hook), rules }] }
}

fn open(reader: &Arc<Reader>) -> io::Result<Netlink> {
    Ok(Netlink::open(NETLINK_NETFILTER, &[])?.through(reader))
}

/// Whether an error means that the kernel lacks the subsystem that was asked.
pub(super) fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL | libc::EOPNOTSUPP))
}

fn read_objects(netlink: &mut Netlink, reader: &Arc<Reader>) -> io::Result<Ruleset> {
    let mut ruleset = Ruleset::default();
    let mut chains = HashMap::new();
    for message in dump(netlink, GET_CHAIN)? {
        let name = name_of(&message, CHAIN_NAME)?;
        let hook = parse_hook(name.0, Attributes::after(HEADER, &message));
        chains.insert(name, ruleset.chains.len());
        ruleset.chains.push(Chain { hook, rules: Vec::new() });
    }
    if chains.is_empty() {
        return Ok(ruleset);
    }
    let mut sets = Sets::read(netlink, reader)?;
    for message in dump(netlink, GET_RULE)? {
        let name = name_of(&message, RULE_CHAIN)?;
        let index = *chains.get(&name).ok_or(io::ErrorKind::NotFound)?;
        let mut table = Table { family: name.0, name: &name.1, chains: &chains, sets: &mut sets };
        let expressions = Attributes::after(HEADER, &message).nested(RULE_EXPRESSIONS);
        ruleset.chains[index].rules.extend(table.parse_rule(expressions)?);
    }
    Ok(ruleset)
}

/// All objects of a kind, in the families whose hooks AF_XDP skips.
///
/// The kernel does ARP itself, and a bridge's hooks lie beneath the device that we would attach to.
fn dump(netlink: &mut Netlink, kind: u16) -> io::Result<Vec<Vec<u8>>> {
    netlink.dump(kind, &[0; HEADER], |all: &mut Vec<_>, message| {
        if matches!(message.first(), Some(&(INET | IPV4 | IPV6 | NETDEV))) {
            all.push(message.to_vec());
        }
    })
}

fn name_of(message: &[u8], attribute: u16) -> io::Result<Name> {
    let attributes = Attributes::after(HEADER, message);
    let name = || Some((*message.first()?, attributes.text(TABLE)?, attributes.text(attribute)?));
    name().ok_or(io::ErrorKind::InvalidData.into())
}

fn parse_hook(family: u8, chain: Attributes<'_>) -> Option<Hook> {
    let hook = chain.nested(CHAIN_HOOK);
    // A hook that names devices by a prefix gets an empty list, which stands for all.
    let listed = hook.nested(HOOK_DEVS).iter().map(|(kind, name)| {
        let name = name.split(|&byte| byte == 0).next().filter(|_| kind == DEVICE_NAME)?;
        String::from_utf8(name.into()).ok()
    });
    let devices = listed.chain(hook.text(HOOK_DEV).map(Some)).collect::<Option<_>>();
    Some(Hook {
        family,
        number: hook.be32(HOOK_HOOKNUM)? as i32,
        devices: devices.unwrap_or_default(),
        kind: match chain.text(CHAIN_TYPE).as_deref() {
            Some("nat") => ChainKind::Nat,
            Some("route") => ChainKind::Route,
            _ => ChainKind::Filter,
        },
        policy_drops: chain.be32(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
    })
}
