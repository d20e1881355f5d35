//! Reads nftables' chains, their rules, and the sets that those refer to.
//!
//! The names of the constants are those of `linux/netfilter/nf_tables.h`, without `NFTA_`.

mod expressions;
mod sets;
#[cfg(test)]
mod tests;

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

const GET_CHAIN: u16 = message_type(libc::NFT_MSG_GETCHAIN);
const GET_RULE: u16 = message_type(libc::NFT_MSG_GETRULE);
const GET_GENERATION: u16 = message_type(libc::NFT_MSG_GETGEN);
/// How often the rules are read while they keep changing.
const READ_ATTEMPTS: usize = 5;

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
const EXPR_NAME: u16 = 1;
const EXPR_DATA: u16 = 2;
const DATA_VALUE: u16 = 1;

/// The full name of a chain or a set.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Name {
    family: u8,
    table: String,
    object: String,
}

pub(super) fn read(reader: &Arc<Reader>) -> io::Result<Ruleset> {
    let generation = |netlink: &mut Netlink| {
        let reply = netlink.get(GET_GENERATION, &[0; HEADER], &[])?;
        io::Result::Ok(Attributes::after(HEADER, &reply).be32(GEN_ID))
    };
    let opened = Netlink::privileged(NETLINK_NETFILTER, reader)
        .and_then(|mut netlink| Ok((generation(&mut netlink)?, netlink)));
    let (mut before, mut netlink) = match opened {
        Err(error) if is_absent(&error) => return Ok(Ruleset::default()),
        opened => opened?,
    };
    // The objects come in several dumps, which belong together only if nothing changed meanwhile.
    for _ in 0..READ_ATTEMPTS {
        let ruleset = read_objects(&mut netlink, reader);
        let after = generation(&mut netlink)?;
        if after == before {
            return ruleset;
        }
        before = after;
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

/// Whether an error means that the kernel lacks the subsystem that was asked.
pub(super) fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL | libc::EOPNOTSUPP))
}

fn read_objects(netlink: &mut Netlink, reader: &Arc<Reader>) -> io::Result<Ruleset> {
    let mut ruleset = Ruleset::default();
    let mut chains = HashMap::new();
    for message in dump(netlink, GET_CHAIN)? {
        let name = name_of(&message, CHAIN_NAME)?;
        let hook = parse_hook(name.family, Attributes::after(HEADER, &message));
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
        let mut table =
            Table { family: name.family, name: &name.table, chains: &chains, sets: &mut sets };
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
    let invalid = io::ErrorKind::InvalidData;
    Ok(Name {
        family: *message.first().ok_or(invalid)?,
        table: attributes.text(TABLE).ok_or(invalid)?,
        object: attributes.text(attribute).ok_or(invalid)?,
    })
}

/// The bytes of an attribute that is an `nft_data`, unless that holds a verdict.
fn value(object: Attributes<'_>, attribute: u16) -> Option<Vec<u8>> {
    object.nested(attribute).bytes(DATA_VALUE).map(<[u8]>::to_vec)
}

const fn message_type(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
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
