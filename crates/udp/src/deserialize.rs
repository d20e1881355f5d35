//! Options from serde, by way of their text.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};

use crate::{
    builder::Builder,
    modes::{Wait, XdpMode},
    settings::is_same_word,
};

/// Reads a map of the options that [`set`](Builder::set) takes, or a string as `parse` does.
///
/// `interface`, `queues`, `allow` and `deny` may be lists. The format must describe itself, as
/// TOML, YAML and JSON do.
impl<'de> Deserialize<'de> for Builder {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Options)
    }
}

macro_rules! as_text {
    ($($name:ident),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(Error::custom)
            }
        }
    )*};
}

as_text!(XdpMode, Wait);

struct Options;

impl<'de> Visitor<'de> for Options {
    type Value = Builder;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an interface's name, or a map of its options")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Builder, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Builder, A::Error> {
        let mut builder = Builder::unnamed();
        while let Some((name, values)) = map.next_entry::<String, Values>()? {
            let adds = ["interface", "allow", "deny"].iter().any(|it| is_same_word(it, &name));
            let values = match values {
                Values::One(value) => vec![value],
                Values::List(values) if adds => values,
                Values::List(values) => vec![values.join(",")],
            };
            for value in values {
                builder = builder.set(&name, &value).map_err(Error::custom)?;
            }
        }
        builder.finish().map_err(Error::custom)
    }
}

enum Values {
    One(String),
    List(Vec<String>),
}

impl<'de> Deserialize<'de> for Values {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Texts)
    }
}

struct Texts;

impl<'de> Visitor<'de> for Texts {
    type Value = Values;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, a whole number, a boolean, or a list of them")
    }

    fn visit_str<E>(self, value: &str) -> Result<Values, E> {
        Ok(Values::One(value.into()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Values, E> {
        Ok(Values::One(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Values, E> {
        Ok(Values::One(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Values, E> {
        Ok(Values::One(value.to_string()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Values, A::Error> {
        let mut values = Vec::new();
        while let Some(value) = list.next_element()? {
            match value {
                Values::One(value) => values.push(value),
                Values::List(_) => return Err(Error::custom("a list holds a list: make them one")),
            }
        }
        Ok(Values::List(values))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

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
