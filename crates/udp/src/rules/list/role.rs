//! What the name of a column or of a JSON field says about its values.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// The address, prefix or range.
    Entry,
    /// Several entries, or their number.
    Entries,
    /// A netmask or a prefix length.
    Mask,
    /// A number, which could be a number of addresses.
    Amount,
    /// Whether to allow or to deny.
    Action,
    /// Something else that a list could deny, such as a domain.
    Subject,
    /// Free text, which may mention other addresses.
    Remark,
    Other,
}

impl Role {
    /// Case, punctuation and the IP version make no difference: `ipv6_prefix` is `IpPrefix`.
    pub(super) fn of(name: &str) -> Self {
        let name = simplify(name);
        if names_entry(&name) {
            return Self::Entry;
        }
        let singulars = [name.strip_suffix('s'), name.strip_suffix("es")];
        if singulars.into_iter().flatten().any(names_entry) {
            return Self::Entries;
        }
        match &*name {
            "prefixlen" | "prefixlength" | "length" | "len" | "bits" => Self::Mask,
            _ if name.contains("mask") => Self::Mask,
            "count" | "size" | "hosts" => Self::Amount,
            "action" | "allow" => Self::Action,
            "asn" | "domain" | "host" | "hostname" => Self::Subject,
            "comment" | "comments" | "note" | "notes" | "description" | "reason" | "remark"
            | "remarks" => Self::Remark,
            _ => Self::Other,
        }
    }
}

fn simplify(name: &str) -> String {
    let mut name = name.to_ascii_lowercase();
    name.retain(|c| c.is_alphanumeric());
    name.replace("v4", "").replace("v6", "")
}

fn names_entry(name: &str) -> bool {
    let name = name.strip_prefix("src").or(name.strip_prefix("source")).unwrap_or(name);
    let kinds = ["cidr", "prefix", "network", "subnet", "range", "address", "addr"];
    matches!(name, "ip" | "addressprefix" | "cidrblock")
        || kinds.contains(&name.strip_prefix("ip").unwrap_or(name))
}
