//! Options from serde. Each value is read as its text would be, so that both forms agree.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, Visitor},
};

use super::{Builder, Setting};
use crate::modes::XdpMode;

/// The options that add to what came before. A list repeats them.
const REPEATED: [&str; 3] = ["interface", "allow", "deny"];

/// Reads a map of the options that [`set`](Builder::set) takes, or a string as `parse` does.
///
/// `interface`, `queues`, `allow` and `deny` may be lists. The format must describe itself, as
/// TOML, YAML and JSON do.
impl<'de> Deserialize<'de> for Builder {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BuilderVisitor)
    }
}

impl Serialize for XdpMode {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for XdpMode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(Error::custom)
    }
}

struct BuilderVisitor;

impl<'de> Visitor<'de> for BuilderVisitor {
    type Value = Builder;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an interface's name, or a map of its options")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Builder, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Builder, A::Error> {
        let mut builder = Builder::unnamed();
        while let Some((name, value)) = map.next_entry::<String, Value>()? {
            let mut texts: Vec<_> = match value {
                Value::One(scalar) => vec![scalar.into_text()],
                Value::List(scalars) => scalars.into_iter().map(Scalar::into_text).collect(),
            };
            if !Setting::named(&name).is_some_and(|setting| REPEATED.contains(&setting.name)) {
                texts = vec![texts.join(",")];
            }
            for text in texts {
                builder = builder.set(&name, &text).map_err(Error::custom)?;
            }
        }
        builder.finish().map_err(Error::custom)
    }
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a string, a whole number, a boolean, or a list of those: if a list \
                 holds lists, make them one"
)]
enum Value {
    One(Scalar),
    List(Vec<Scalar>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Scalar {
    Text(String),
    Number(i64),
    Switch(bool),
}

impl Scalar {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string(),
            Self::Switch(switch) => switch.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::Wait;

    #[test]
    fn a_map_and_a_string_give_the_same_options() {
        let map = json!({
            "interface": ["eth0", "eth1"], "queues": [8, "0-1"], "workers": 2, "fallback": true,
            "allow": [], "deny": "192.0.2.1", "wait": "busy-poll",
        });
        let text =
            json!("eth0 eth1 queues=0,1,8 workers=2 fallback=true deny=192.0.2.1 wait=busy-poll");
        let [map, text] =
            [map, text].map(|value| format!("{:?}", from_value::<Builder>(value).unwrap()));
        assert!(map == text && map.contains("[0, 1, 8]"), "{map}\n{text}");
        assert_eq!(json!([XdpMode::ZeroCopy]), json!(["zero-copy"]));
        assert_eq!(from_value::<Wait>(json!("busy-poll")).unwrap(), Wait::BusyPoll);
    }

    #[test]
    fn nothing_unknown_or_ambiguous_is_passed_over() {
        for (value, advice) in [
            (json!({ "interface": "eth0", "denied": "192.0.2.1" }), "no option \"denied\""),
            (json!({ "interface": "eth0", "workers": [1, 2] }), "a whole number"),
            (json!({ "interface": "eth0", "queues": [] }), "give it a value"),
            (json!({ "interface": "eth0", "deny": null }), "expected a string"),
            (json!({ "interface": [["eth0"]] }), "make them one"),
            (json!({ "workers": 2 }), "no interface is named"),
        ] {
            let error = from_value::<Builder>(value).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
