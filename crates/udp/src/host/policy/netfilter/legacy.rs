//! Reads the tables of iptables-legacy.
//!
//! A table is a run of entries, each with a fixed header, its matches and a target. A chain is a
//! stretch of that run, and a jump names an offset in it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind},
    os::{fd::AsFd, unix::fs::FileExt},
    path::Path,
};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    packet::{Field, IPV4, IPV6},
    rule::{Effect, Rule, Step, Test, Verdict},
    ruleset::{Chain, ChainKind, Hook, Ruleset},
    xtables,
};
use crate::{
    host::{
        netlink::{u16_at, u32_at},
        policy::Reader,
    },
    sys::Query,
};

const TABLES: [&str; 5] = ["raw", "mangle", "nat", "filter", "security"];
const HOOKS: usize = 5;
/// `ipt_getinfo`: a name, a bit for each hook, the offsets of their chains, and the table's size.
const SUMMARY_LEN: usize = 84;
const VALID_HOOKS_AT: usize = 32;
const HOOK_OFFSETS_AT: usize = 36;
const SIZE_AT: usize = 80;
/// `ipt_get_entries`: a name and the table's size, before the entries.
const REQUEST_LEN: usize = 40;
/// A match or a target starts with its size, its name and its revision.
const EXTENSION_HEADER: usize = 32;
/// A larger table has some hundred thousand rules, and counts as unreadable.
const MAX_TABLE_BYTES: u32 = 64 << 20;
const READ_ATTEMPTS: usize = 5;

// The verdicts of the standard target. One that is not negative is the offset of a chain.
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// Where `ipt_entry` and `ip6t_entry` differ.
struct Layout {
    family: u8,
    prefix: &'static str,
    address_len: usize,
    /// Where the IP header has its source.
    source_offset: usize,
    flags_at: usize,
    goto_flag: u8,
    offsets_at: usize,
    header_len: usize,
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        family: IPV4,
        prefix: "ip",
        address_len: 4,
        source_offset: 12,
        flags_at: 82,
        goto_flag: 2,
        offsets_at: 88,
        header_len: 112,
    },
    Layout {
        family: IPV6,
        prefix: "ip6",
        address_len: 16,
        source_offset: 8,
        flags_at: 131,
        goto_flag: 4,
        offsets_at: 140,
        header_len: 168,
    },
];

/// The rules, and whether there may be tables that this user cannot know of.
pub(super) fn read(reader: &Reader) -> io::Result<(Ruleset, bool)> {
    let mut ruleset = Ruleset::default();
    let mut is_hidden = false;
    for layout in &LAYOUTS {
        let Some(tables) = layout.tables()? else {
            is_hidden = true;
            continue;
        };
        for name in tables {
            let (summary, entries) = layout.fetch(reader, &name)?;
            layout
                .add_table(&mut ruleset, &name, &summary, &entries)
                .ok_or(ErrorKind::InvalidData)?;
        }
    }
    Ok((ruleset, is_hidden))
}

#[cfg(any(test, feature = "fuzzing"))]
pub(super) fn parse_as_one_table(bytes: &[u8]) -> Ruleset {
    let mut ruleset = Ruleset::default();
    let mut summary = [0; SUMMARY_LEN];
    summary[VALID_HOOKS_AT..][..4].copy_from_slice(&1u32.to_ne_bytes());
    for layout in &LAYOUTS {
        layout.add_table(&mut ruleset, "filter", &summary, bytes);
    }
    ruleset
}

impl Layout {
    /// The tables that exist, or `None` if that cannot be told.
    fn tables(&self) -> io::Result<Option<Vec<String>>> {
        let module = |table: &str| format!("/sys/module/{}table_{table}", self.prefix);
        let is_loaded = |table: &&str| Path::new(&module(table)).join("refcnt").exists();
        match fs::read_to_string(format!("/proc/thread-self/net/{}_tables_names", self.prefix)) {
            Ok(names) => Ok(Some(names.lines().map(String::from).collect())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Some(Vec::new())),
            Err(error) if error.kind() != ErrorKind::PermissionDenied => Err(error),
            // Only root may read the list. A table's module is loaded when somebody uses it, unless
            // it is built into the kernel.
            Err(_) if Path::new(&module("filter")).exists() && !is_loaded(&"filter") => Ok(None),
            Err(_) => Ok(Some(TABLES.into_iter().filter(is_loaded).map(String::from).collect())),
        }
    }

    /// A table's summary and its entries.
    fn fetch(&self, reader: &Reader, name: &str) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let get = |entries, size: u32, len: usize| {
            // The helper process shares no memory with us, so the argument travels in a file.
            let memory = File::from(memfd_create(c"qxdp-table", MemfdFlags::CLOEXEC)?);
            memory.write_all_at(name.as_bytes(), 0)?;
            memory.write_all_at(&size.to_ne_bytes(), VALID_HOOKS_AT as u64)?;
            memory.set_len(len as u64)?;
            reader
                .ask(Query::LegacyTable { ipv6: self.family == IPV6, entries }, memory.as_fd())?;
            let mut result = vec![0; len];
            memory.read_exact_at(&mut result, 0).map(|()| result)
        };
        let mut attempts = 0;
        loop {
            let summary = get(false, 0, SUMMARY_LEN)?;
            let size = u32_at(&summary, SIZE_AT).filter(|&size| size <= MAX_TABLE_BYTES);
            let size = size.ok_or(ErrorKind::FileTooLarge)?;
            attempts += 1;
            match get(true, size, REQUEST_LEN + size as usize) {
                // The table was replaced between the two calls.
                Err(error) if error.kind() == ErrorKind::WouldBlock && attempts < READ_ATTEMPTS => {
                }
                reply => return Ok((summary, reply?.split_off(REQUEST_LEN))),
            }
        }
    }

    fn add_table(
        &self,
        ruleset: &mut Ruleset,
        name: &str,
        summary: &[u8],
        table: &[u8],
    ) -> Option<()> {
        let mut hooks = BTreeMap::new();
        for number in 0..HOOKS {
            if u32_at(summary, VALID_HOOKS_AT)? >> number & 1 != 0 {
                hooks
                    .insert(u32_at(summary, HOOK_OFFSETS_AT + 4 * number)? as usize, number as i32);
            }
        }
        // A chain of the user's starts behind an entry with the target `ERROR`, which names it.
        let mut entries = Vec::new();
        let mut starts = BTreeMap::new();
        let mut offset = 0;
        let mut follows_name = false;
        while offset < table.len() {
            let len = usize::from(u16_at(&table[offset..], self.offsets_at + 2)?);
            let entry = table[offset..].get(..len).filter(|_| len >= self.header_len)?;
            if follows_name || hooks.contains_key(&offset) {
                starts.insert(offset, ruleset.chains.len() + starts.len());
            }
            follows_name = extension(self.target(entry)?)?.0 == "ERROR";
            if !follows_name {
                entries.push((offset, entry));
            }
            offset += len;
        }

        // A jump can name a later chain, so the rules are read only once all chains are known.
        for (offset, entry) in entries {
            if starts.contains_key(&offset) {
                let hook = hooks.get(&offset).map(|&number| self.hook(name, number));
                ruleset.chains.push(Chain { hook, rules: Vec::new() });
            }
            let rule = self.rule(entry, offset + entry.len(), &starts)?;
            let chain = ruleset.chains.last_mut()?;
            // The last entry of a base chain is its policy.
            if let Some(hook) = &mut chain.hook {
                hook.policy_drops = rule == [Step::Verdict(Verdict::Drop)];
            }
            chain.rules.push(rule);
        }
        Some(())
    }

    fn hook(&self, table: &str, number: i32) -> Hook {
        let kind = match (table, number) {
            ("nat", _) => ChainKind::Nat,
            ("mangle", libc::NF_INET_LOCAL_OUT) => ChainKind::Route,
            _ => ChainKind::Filter,
        };
        Hook { family: self.family, number, devices: Vec::new(), kind, policy_drops: false }
    }

    fn target<'a>(&self, entry: &'a [u8]) -> Option<&'a [u8]> {
        entry.get(usize::from(u16_at(entry, self.offsets_at)?)..)
    }

    /// `next` is the offset of the following entry, and `chains` has the index of each chain.
    fn rule(&self, entry: &[u8], next: usize, chains: &BTreeMap<usize, usize>) -> Option<Rule> {
        let mut rule = self.header_tests(entry)?;
        let target = self.target(entry)?;
        let mut matches = entry.get(self.header_len..entry.len() - target.len())?;
        while !matches.is_empty() {
            let (name, revision, info) = extension(matches)?;
            xtables::add_match(&mut rule, name, revision.into(), info);
            matches = &matches[EXTENSION_HEADER + info.len()..];
        }
        let (name, _, info) = extension(target)?;
        if !name.is_empty() {
            xtables::add_target(&mut rule, name, info);
            return Some(rule);
        }
        let is_goto = entry[self.flags_at] & self.goto_flag != 0;
        rule.push(match u32_at(info, 0)? as i32 {
            DROP => Step::Verdict(Verdict::Drop),
            ACCEPT => Step::Verdict(Verdict::Accept),
            RETURN => Step::Verdict(Verdict::Return),
            ..0 => Step::Effect(Effect::Divert),
            // A rule without a target only counts.
            offset if offset as usize == next => return Some(rule),
            offset if is_goto => Step::Verdict(Verdict::Goto(*chains.get(&(offset as usize))?)),
            offset => Step::Verdict(Verdict::Jump(*chains.get(&(offset as usize))?)),
        });
        Some(rule)
    }

    /// An entry starts with two addresses and their masks, two devices and theirs, and a protocol.
    fn header_tests(&self, entry: &[u8]) -> Option<Rule> {
        const NAME_LEN: usize = 16;
        const ONLY_FRAGMENTS: u8 = 1;
        const NOT_INPUT_DEVICE: u8 = 0x01;
        const NOT_OUTPUT_DEVICE: u8 = 0x02;
        const NOT_SOURCE: u8 = 0x08;
        const NOT_DESTINATION: u8 = 0x10;
        const NOT_FRAGMENT: u8 = 0x20;
        const NOT_PROTOCOL: u8 = 0x40;

        let len = self.address_len;
        let address = |offset| Field::Network { offset, len };
        let names_at = 4 * len;
        // Each field has its place and its length in the entry, and the bit that negates it.
        let fields = [
            (address(self.source_offset), 0, len, NOT_SOURCE),
            (address(self.source_offset + len), len, len, NOT_DESTINATION),
            (Field::Meta(libc::NFT_META_IIFNAME), names_at, NAME_LEN, NOT_INPUT_DEVICE),
            (Field::Meta(libc::NFT_META_OIFNAME), names_at + NAME_LEN, NAME_LEN, NOT_OUTPUT_DEVICE),
        ];
        let flags = entry[self.flags_at];
        let negations = entry[self.flags_at + 1];
        let mut rule = Rule::new();
        for (field, at, len, negation) in fields {
            // Both addresses come before their masks, and so do both names.
            let mask = &entry[at + 2 * len..][..len];
            let value: Vec<_> = entry[at..].iter().zip(mask).map(|(a, b)| a & b).collect();
            let negated = negations & negation != 0;
            if negated || mask.iter().any(|&byte| byte != 0) {
                rule.push(Step::Test(Test::equals(field, mask, &value, negated)));
            }
        }
        let protocol = u16_at(entry, names_at + 4 * NAME_LEN)? as u8;
        if protocol != 0 {
            let field = Field::Meta(libc::NFT_META_L4PROTO);
            let negated = negations & NOT_PROTOCOL != 0;
            rule.push(Step::Test(Test::equals(field, &[], &[protocol], negated)));
        }
        if self.family == IPV4 && flags & ONLY_FRAGMENTS != 0 && negations & NOT_FRAGMENT == 0 {
            rule.push(Step::Unmatchable);
        }
        Some(rule)
    }
}

/// The name, the revision and the data of the match or target that `bytes` start with.
fn extension(bytes: &[u8]) -> Option<(&str, u8, &[u8])> {
    let info = bytes.get(EXTENSION_HEADER..usize::from(u16_at(bytes, 0)?))?;
    let name = bytes[2..EXTENSION_HEADER - 1].split(|&byte| byte == 0).next()?;
    Some((str::from_utf8(name).ok()?, bytes[EXTENSION_HEADER - 1], info))
}
