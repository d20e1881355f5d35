//! Finds the types and traits of unstable crates in a library's public API, from rustdoc's JSON.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::Value;

/// Crates whose API may change in any release. aya and xsk-rs re-export from the last two.
const UNSTABLE: [&str; 8] = [
    "qxdp_base",
    "qxdp_engine",
    "qxdp_device",
    "qxdp_quic",
    "aya",
    "xsk_rs",
    "aya_obj",
    "libxdp_sys",
];

/// Describes each place where an item that users can reach names an unstable one.
pub(super) fn find(library: &Value) -> Result<BTreeSet<String>> {
    let root = library["root"].as_u64().context("rustdoc's JSON has no root module")?;
    let mut walk = Walk { library, seen: BTreeSet::new(), leaks: BTreeSet::new() };
    walk.visit(root, "");
    Ok(walk.leaks)
}

struct Walk<'a> {
    library: &'a Value,
    seen: BTreeSet<u64>,
    leaks: BTreeSet<String>,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: u64, owner: &str) {
        let item = self.item(id);
        if !is_visible(item) || self.is_private_impl(item) || !self.seen.insert(id) {
            return;
        }
        let implemented = item["inner"]["impl"]["trait"]["path"].as_str();
        let place = match (self.path(id), item["name"].as_str(), implemented) {
            (Some(path), ..) => path,
            (_, Some(name), _) => format!("{owner}::{name}"),
            (.., Some(name)) => format!("<{owner} as {name}>"),
            _ => owner.into(),
        };
        let links = Links::within(&item["inner"]);
        for named in links.named {
            match self.path(named).filter(|path| is_unstable(path)) {
                Some(path) => _ = self.leaks.insert(format!("{place} names {path}")),
                None => self.visit(named, &place),
            }
        }
        for member in links.members {
            self.visit(member, &place);
        }
    }

    /// Whether `item` is an `impl` that users cannot call, or that the library did not write.
    fn is_private_impl(&self, item: &Value) -> bool {
        let Some(block) = item["inner"].get("impl") else {
            return false;
        };
        if block["trait"].is_null() {
            let members = Links::within(&block["items"]).members;
            return !members.into_iter().any(|id| is_visible(self.item(id)));
        }
        let mut named =
            [&block["trait"], &block["for"]].into_iter().flat_map(|part| Links::within(part).named);
        block["is_synthetic"] == true
            || !block["blanket_impl"].is_null()
            || named.any(|id| self.item(id).is_object() && !is_visible(self.item(id)))
    }

    /// Null for most items of other crates.
    fn item(&self, id: u64) -> &'a Value {
        &self.library["index"][id.to_string()]
    }

    /// Where the item is defined. Fields, methods, `impl`s and re-exports have no path.
    fn path(&self, id: u64) -> Option<String> {
        let segments = self.library["paths"][id.to_string()]["path"].as_array()?;
        Some(segments.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("::"))
    }
}

/// The IDs in the description of an item.
///
/// Rustdoc lists members as arrays of IDs, and gives every reference to an item an `id`. Relying
/// on no more than that covers each kind of type and bound, in any version of the format.
#[derive(Default)]
struct Links {
    members: Vec<u64>,
    named: Vec<u64>,
}

impl Links {
    fn within(value: &Value) -> Self {
        let mut links = Self::default();
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            match value {
                Value::Array(values) => {
                    links.members.extend(values.iter().filter_map(Value::as_u64));
                    pending.extend(values);
                }
                Value::Object(fields) => {
                    links.named.extend(value["id"].as_u64());
                    pending.extend(fields.values());
                }
                _ => {}
            }
        }
        links
    }
}

/// "default" is for what is as visible as its owner: variants, `impl`s and the items of traits.
fn is_visible(item: &Value) -> bool {
    item["visibility"] == "public" || item["visibility"] == "default"
}

fn is_unstable(path: &str) -> bool {
    path.split("::").next().is_some_and(|name| UNSTABLE.contains(&name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const SOCKET: u64 = 1;
    const PRIVATE: u64 = 2;
    const UNEXPORTED: u64 = 3;
    const SHARD: u64 = 10;
    const FROM: u64 = 11;
    /// The item under test, and the method that it may hold.
    const SUBJECT: u64 = 20;
    const METHOD: u64 = 21;

    fn item(name: Option<&str>, visibility: &str, inner: Value) -> Value {
        json!({ "name": name, "visibility": visibility, "inner": inner })
    }

    fn named(id: u64) -> Value {
        json!({ "resolved_path": { "id": id } })
    }

    fn field(visibility: &str, id: u64) -> Value {
        item(Some("field"), visibility, json!({ "struct_field": named(id) }))
    }

    fn from(source: u64) -> Value {
        let args = json!({ "angle_bracketed": { "args": [{ "type": named(source) }] } });
        let from = json!({ "path": "From", "id": FROM, "args": args });
        let block = json!({ "trait": from, "for": named(SOCKET), "items": [METHOD] });
        item(None, "default", json!({ "impl": block }))
    }

    /// The leaks of a library whose public `Socket` has `subject` as a member.
    fn leaks(subject: Value, method_visibility: &str) -> Vec<String> {
        let method = json!({ "function": { "sig": { "inputs": [["shard", named(SHARD)]] } } });
        let library = json!({
            "root": 0,
            "index": {
                "0": item(Some("lib"), "public", json!({ "module": { "items": [1, 2, 4] } })),
                "1": item(Some("Socket"), "public", json!({ "struct": { "impls": [SUBJECT] } })),
                "2": item(Some("Private"), "crate", json!({ "struct": { "fields": [5] } })),
                "3": item(Some("Unexported"), "public", json!({ "struct": { "fields": [5] } })),
                "4": item(Some("inner"), "crate", json!({ "module": { "items": [3] } })),
                "5": field("public", SHARD),
                "20": subject,
                "21": item(Some("method"), method_visibility, method),
            },
            "paths": {
                "0": { "path": ["lib"] },
                "1": { "path": ["lib", "Socket"] },
                "3": { "path": ["lib", "inner", "Unexported"] },
                "10": { "path": ["qxdp_engine", "Shard"] },
                "11": { "path": ["core", "convert", "From"] },
            },
        });
        let place = |leak: String| leak.replace(" names qxdp_engine::Shard", "");
        find(&library).unwrap().into_iter().map(place).collect()
    }

    fn inherent() -> Value {
        item(None, "default", json!({ "impl": { "trait": null, "items": [METHOD] } }))
    }

    #[test]
    fn fields_signatures_re_exports_and_trait_impls_leak() {
        assert_eq!(leaks(field("public", SHARD), "crate"), ["lib::Socket::field"]);
        assert_eq!(leaks(inherent(), "public"), ["lib::Socket::method"]);
        let re_export = item(None, "public", json!({ "use": { "id": SHARD } }));
        assert_eq!(leaks(re_export, "crate"), ["lib::Socket"]);
        assert_eq!(
            leaks(from(SHARD), "default"),
            ["<lib::Socket as From>", "<lib::Socket as From>::method"]
        );
    }

    #[test]
    fn a_type_that_only_a_signature_reaches_is_public() {
        assert_eq!(leaks(field("public", UNEXPORTED), "crate"), ["lib::inner::Unexported::field"]);
    }

    #[test]
    fn private_items_and_blanket_impls_do_not_leak() {
        let mut blanket = from(SHARD);
        blanket["inner"]["impl"]["blanket_impl"] = json!({ "generic": "T" });
        assert!(leaks(field("crate", SHARD), "crate").is_empty());
        assert!(leaks(inherent(), "crate").is_empty());
        assert!(leaks(from(PRIVATE), "default").is_empty());
        assert!(leaks(blanket, "default").is_empty());
    }
}
