//! The cells of a row or the fields of an object, and whether they leave their entry's meaning clear.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    Action, Problem,
    entry::{Entry, mentions_address},
    role::Role,
};

pub(super) struct Record {
    action: Action,
    entry: Option<Entry>,
    is_ambiguous: bool,
    /// A field that is named as an entry holds something else.
    has_bad_entry: bool,
    has_mask: bool,
    has_subject: bool,
    /// The smallest number of addresses that a field may state.
    amount: Option<u64>,
}

impl Record {
    pub(super) fn new(action: Action) -> Self {
        Self {
            action,
            entry: None,
            is_ambiguous: false,
            has_bad_entry: false,
            has_mask: false,
            has_subject: false,
            amount: None,
        }
    }

    /// Takes a value whose meaning has a name.
    pub(super) fn add(&mut self, role: Role, text: &str) {
        let action = Action::named(text);
        match role {
            Role::Entry => match Entry::parse(text) {
                Some(entry) => return self.add_entry(entry),
                None => {
                    self.has_bad_entry = true;
                    self.has_mask |= number(text.trim_start_matches('/')).is_some();
                }
            },
            _ if text.is_empty() => {}
            Role::Remark if self.entry.is_some() => return,
            Role::Mask => return self.has_mask = true,
            Role::Amount | Role::Entries => {
                let amount = number(text).filter(|&amount| could_count_addresses(amount));
                self.amount = self.amount.into_iter().chain(amount).min();
            }
            Role::Action => self.is_ambiguous |= action.is_none(),
            Role::Subject => self.has_subject = true,
            // Until there is an entry, an address in a remark may be the one that is meant.
            Role::Remark => return self.has_subject |= mentions_address(text),
            Role::Other => {}
        }
        self.is_ambiguous |= action.is_some_and(|action| action != self.action);
        self.is_ambiguous |= mentions_address(text);
    }

    pub(super) fn add_entry(&mut self, entry: Entry) {
        self.is_ambiguous |= self.entry.replace(entry).is_some();
    }

    #[cfg(feature = "list-formats")]
    pub(super) fn has_entry(&self) -> bool {
        self.entry.is_some()
    }

    /// The entry, if there is one.
    pub(super) fn finish(self) -> Result<Option<Entry>, Problem> {
        let Some(entry) = self.entry else {
            if self.has_bad_entry {
                return Err(Problem::Syntax);
            }
            let is_unread = self.is_ambiguous || self.has_subject;
            return if is_unread { Err(Problem::Ambiguous) } else { Ok(None) };
        };
        let could_be_wider = entry.address.is_some_and(|address| {
            self.has_mask || self.amount.is_some_and(|amount| could_be_count(address, amount))
        });
        if self.is_ambiguous || could_be_wider { Err(Problem::Ambiguous) } else { Ok(Some(entry)) }
    }
}

/// A spreadsheet may write 24 as `24.0` or `24,0`.
pub(super) fn number(text: &str) -> Option<u64> {
    let is_numeric = text.starts_with(|c: char| c.is_ascii_digit() || c == '+');
    let number: f64 = is_numeric.then(|| text.replace(',', "."))?.parse().ok()?;
    Some(number as u64)
}

/// Whether the number right after an address could be a prefix length or a count of addresses.
pub(super) fn could_be_size(address: IpAddr, number: u64) -> bool {
    let usual = if address.is_ipv4() { 16..32 } else { 32..128 };
    usual.contains(&number)
        || number < usual.start && starts_network(address, number)
        || could_be_count(address, number)
}

/// The same for a number that stands further away, and so is more likely a score or a port. It is
/// doubted only where the address starts a whole /24 or /64 of that size.
pub(super) fn could_be_distant_size(address: IpAddr, number: u64) -> bool {
    let longest = if address.is_ipv4() { 24 } else { 64 };
    number <= longest && starts_network(address, number) || could_be_count(address, number)
}

fn could_be_count(address: IpAddr, number: u64) -> bool {
    let bits: u64 = if address.is_ipv4() { 32 } else { 128 };
    could_count_addresses(number)
        && starts_network(address, bits.saturating_sub(number.ilog2().into()))
}

fn could_count_addresses(number: u64) -> bool {
    number >= 256 && number.is_power_of_two()
}

fn starts_network(address: IpAddr, len: u64) -> bool {
    IpNet::new(address, len as u8).is_ok_and(|net| net.network() == address)
}
