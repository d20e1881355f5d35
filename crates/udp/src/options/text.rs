//! Options from text.

use std::{fmt::Display, path::PathBuf, str::FromStr};

use qxdp_engine::Wait;

use super::{Builder, Flag, SETTINGS};
use crate::{
    error::Error,
    modes::XdpMode,
    rules::{Rules, RulesError},
};

/// The most characters of a name or a value that an error repeats.
const MAX_QUOTED_CHARS: usize = 64;

/// One option that can be given as text.
pub struct Setting {
    /// The name of its method.
    pub name: &'static str,
    /// Its spelling in `qxdp`, if the flag is simply the option.
    pub flag: Option<Flag>,
    /// Sets it from text, or says what to write.
    pub set: fn(Builder, &str) -> Result<Builder, String>,
}

impl Setting {
    pub(super) const fn new(
        name: &'static str,
        set: fn(Builder, &str) -> Result<Builder, String>,
    ) -> Self {
        Self { name, flag: None, set }
    }

    pub(super) const fn with_flag(self, flag: Flag) -> Self {
        Self { flag: Some(flag), ..self }
    }

    pub(super) fn named(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| is_same_word(setting.name, name))
    }
}

impl Builder {
    /// Sets an option by the name of its method, from text.
    ///
    /// | Option | Value |
    /// |---|---|
    /// | `mode`, `wait` | As they print: `zero-copy`, `busy-poll` |
    /// | Those that take a `bool` | `true` or `false` |
    /// | `spin_time`, `memory_budget`, `max_rate` | With a unit: `50us`, `256MiB`, `2.5gbit` |
    /// | `queues` | `0-3,8` |
    /// | `interface` | A further name |
    /// | `allow`, `deny`, `source_rate` | What [`Rules`] takes. They add to the rules so far. `allow` only makes exceptions to `deny` |
    ///
    /// Case does not matter in a name or a word, and `-` is the same as `_`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such option, or the text is no value of its kind.
    pub fn set(self, name: &str, value: &str) -> Result<Self, Error> {
        let Some(setting) = Setting::named(name) else {
            let names: Vec<_> = SETTINGS.iter().map(|setting| setting.name).collect();
            return Err(Error::Invalid(format!(
                "there is no option {}: use one of {}",
                quote(name),
                names.join(", ")
            )));
        };
        let outcome = match value.trim() {
            "" => Err("give it a value, or leave it out".into()),
            value => (setting.set)(self, value),
        };
        outcome.map_err(|advice| refuse(setting.name, value, &advice))
    }

    pub(super) fn edit_rules(
        mut self,
        edit: impl FnOnce(&mut Rules) -> Result<&mut Rules, RulesError>,
    ) -> Result<Self, String> {
        edit(self.rules.get_or_insert_default()).map_err(|error| error.to_string())?;
        Ok(self)
    }

    /// The defaults, with no interface yet.
    pub(super) fn unnamed() -> Self {
        let mut builder = Self::new("");
        builder.options.names.clear();
        builder
    }

    /// Checks options that began [unnamed](Self::unnamed).
    pub(super) fn finish(mut self) -> Result<Self, Error> {
        if self.options.names.is_empty() {
            if self.options.mode != XdpMode::Off {
                return Err(Error::Invalid(
                    "no interface is named: name one, such as eth0 or auto, or use the mode `off`"
                        .into(),
                ));
            }
            self.options.names.push(String::new());
        }
        self.options.check()?;
        Ok(self)
    }
}

/// Reads interfaces, and options as [`set`](Builder::set) takes them, with spaces between them.
impl FromStr for Builder {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut builder = Self::unnamed();
        for word in text.split_whitespace() {
            builder = match word.split_once('=') {
                Some((name, value)) => builder.set(name, value)?,
                // An option without its value must not pass for the name of an interface.
                None if Setting::named(word).is_some() => builder.set(word, "")?,
                None => builder.interface(word),
            };
        }
        builder.finish()
    }
}

/// Reads a mode as it prints.
impl FromStr for XdpMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        mode(text).map_err(|advice| refuse("mode", text, &advice))
    }
}

pub(super) fn mode(text: &str) -> Result<XdpMode, String> {
    one_of(&XdpMode::ALL, text)
}

pub(super) fn wait(text: &str) -> Result<Wait, String> {
    text.parse::<Wait>().map_err(|error| error.to_string())
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    one_of(&[true, false], text)
}

pub(super) fn number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| "write a whole number in the option's range".into())
}

pub(super) fn path(text: &str) -> Result<PathBuf, String> {
    Ok(text.into())
}

fn is_same_word(known: &str, text: &str) -> bool {
    let fold = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    known.bytes().map(fold).eq(text.trim().bytes().map(fold))
}

fn one_of<T: Copy + Display>(values: &[T], text: &str) -> Result<T, String> {
    let words: Vec<_> = values.iter().map(T::to_string).collect();
    match words.iter().position(|word| is_same_word(word, text)) {
        Some(index) => Ok(values[index]),
        None => Err(format!("use one of {}", words.join(", "))),
    }
}

fn refuse(name: &str, value: &str, advice: &str) -> Error {
    Error::Invalid(format!("`{name}` cannot be {}: {advice}", quote(value)))
}

fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(MAX_QUOTED_CHARS).collect::<String>())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_option_reads_as_its_method_would_set_it() {
        let text = "eth0 interface=eth1 MODE=Zero_Copy fallback=true wait=busy-poll spin-time=50us \
                    need_wakeup=false rx_ring=512 tx_ring=128 frame_size=4096 batch_size=8\r\n\
                    memory_budget=1GiB ipv4_checksum=false workers=3 max_rate=1mbit queues=4,0-1 \
                    bypass-host-policy=true follow_devices=true standby=true next_program=/a=b pin_program=/c";
        let expected = (Builder::new("eth0").interface("eth1").mode(XdpMode::ZeroCopy))
            .fallback(true)
            .wait(Wait::BusyPoll)
            .spin_time(Duration::from_micros(50))
            .need_wakeup(false)
            .rx_ring(512)
            .tx_ring(128)
            .frame_size(4096)
            .batch_size(8)
            .memory_budget(1 << 30)
            .ipv4_checksum(false)
            .workers(3)
            .max_rate(1_000_000)
            .queues([0, 1, 4])
            .bypass_host_policy(true)
            .follow_devices(true)
            .standby(true)
            .next_program("/a=b")
            .pin_program("/c");
        assert_eq!(format!("{:?}", text.parse::<Builder>().unwrap()), format!("{expected:?}"));

        let text = "mode=off deny=192.0.2.0/24 allow=192.0.2.7 deny=2001:db8::/32 source_rate=9";
        let rules = text.parse::<Builder>().unwrap().rules.unwrap();
        let admitted =
            ["192.0.2.7", "192.0.2.8", "2001:db8::1"].map(|ip| rules.admits(ip.parse().unwrap()));
        assert_eq!((admitted, rules.rate().0), ([true, false, false], 1_000_000_000 / 9));
    }

    #[test]
    fn modes_read_back_as_they_print() {
        for name in XdpMode::NAMES {
            assert_eq!(name.parse::<XdpMode>().unwrap().to_string(), name);
        }
        for name in Wait::NAMES {
            assert_eq!(name.parse::<Wait>().unwrap().to_string(), name);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        let long = format!("eth0 {}=1", "x".repeat(10_000));
        for (text, advice) in [
            ("", "name one"),
            ("eth0 wokers=2", r#"no option "wokers": use one of interface, mode"#),
            ("eth0 mode=fast", r#"`mode` cannot be "fast": use one of auto, zero-copy"#),
            ("eth0 fallback", "give it a value"),
            ("eth0 mode = native", "give it a value"),
            ("eth0 workers=-1", "a whole number"),
            ("eth0 workers=0", "use 1 to 256"),
            ("eth0 rx_ring=1000", "a power of two"),
            ("eth0 memory_budget=64", "with its unit"),
            ("eth0 deny=192.0.2.0/33", "`deny` cannot be"),
            ("eth0 mode=\u{1b}[31m", r#""\u{1b}[31m""#),
            (&long, "use one of"),
        ] {
            let error = text.parse::<Builder>().unwrap_err().to_string();
            assert!(error.contains(advice) && error.len() < 500, "{error}");
        }
    }
}
