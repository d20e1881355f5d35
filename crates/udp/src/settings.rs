//! Options from text.

use std::{fmt::Display, str::FromStr};

use qxdp_base::{QueueList, units};

use crate::{
    builder::Builder,
    error::Error,
    modes::{Wait, XdpMode},
    rules::{Rules, RulesError},
};

/// The most characters of a name or a value that an error repeats.
const MAX_QUOTED: usize = 64;

type Setter = fn(Builder, &str) -> Result<Builder, String>;

const SETTINGS: [(&str, Setter); 24] = [
    ("interface", |it, text| Ok(it.interface(text))),
    ("mode", |it, text| Ok(it.mode(one_of(&MODES, text)?))),
    ("fallback", |it, text| Ok(it.fallback(switch(text)?))),
    ("bypass_host_policy", |it, text| Ok(it.bypass_host_policy(switch(text)?))),
    ("wait", |it, text| Ok(it.wait(one_of(&WAITS, text)?))),
    ("spin_time", |it, text| Ok(it.spin_time(units::time(text)?))),
    ("need_wakeup", |it, text| Ok(it.need_wakeup(switch(text)?))),
    ("rx_ring", |it, text| Ok(it.rx_ring(number(text)?))),
    ("tx_ring", |it, text| Ok(it.tx_ring(number(text)?))),
    ("frame_size", |it, text| Ok(it.frame_size(number(text)?))),
    ("batch_size", |it, text| Ok(it.batch_size(number(text)?))),
    ("memory_budget", |it, text| Ok(it.memory_budget(units::size(text)?))),
    ("ipv4_checksum", |it, text| Ok(it.ipv4_checksum(switch(text)?))),
    ("checksum_offload", |it, text| Ok(it.checksum_offload(switch(text)?))),
    ("workers", |it, text| Ok(it.workers(number(text)?))),
    ("max_rate", |it, text| Ok(it.max_rate(units::rate(text)?))),
    ("queues", |it, text| Ok(it.queues(QueueList::parse(text)?.0))),
    ("follow_devices", |it, text| Ok(it.follow_devices(switch(text)?))),
    ("standby", |it, text| Ok(it.standby(switch(text)?))),
    ("next_program", |it, text| Ok(it.next_program(text))),
    ("pin_program", |it, text| Ok(it.pin_program(text))),
    ("allow", |it, text| with_rule(it, |rules| rules.allow(text))),
    ("deny", |it, text| with_rule(it, |rules| rules.deny(text))),
    ("source_rate", |it, text| {
        let rate = number(text)?;
        with_rule(it, |rules| rules.source_rate(rate))
    }),
];
const MODES: [XdpMode; 5] =
    [XdpMode::Auto, XdpMode::ZeroCopy, XdpMode::Native, XdpMode::Generic, XdpMode::Off];
const WAITS: [Wait; 5] =
    [Wait::Adaptive, Wait::Block, Wait::Spin, Wait::BusyPoll, Wait::IrqSuspend];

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
    /// ```
    /// let options = qxdp_udp::Interface::builder("eth0").set("memory-budget", "256MiB")?;
    /// # Ok::<(), qxdp_udp::Error>(())
    /// ```
    pub fn set(self, name: &str, value: &str) -> Result<Self, Error> {
        let Some((name, set)) = SETTINGS.iter().find(|(known, _)| is_same_word(known, name)) else {
            let names = SETTINGS.map(|(name, _)| name).join(", ");
            return Err(Error::Invalid(format!(
                "there is no option {}: use one of {names}",
                quote(name)
            )));
        };
        let set = match value.trim() {
            "" => Err("give it a value, or leave it out".into()),
            value => set(self, value),
        };
        set.map_err(|advice| refuse(name, value, &advice))
    }

    /// The defaults, with no interface yet.
    pub(crate) fn unnamed() -> Self {
        let mut builder = Self::new("");
        builder.names.clear();
        builder
    }

    /// Checks options that began [unnamed](Self::unnamed).
    pub(crate) fn finish(mut self) -> Result<Self, Error> {
        if self.names.is_empty() {
            if self.mode != XdpMode::Off {
                return Err(Error::Invalid(
                    "no interface is named: name one, such as eth0 or auto, or use the mode `off`"
                        .into(),
                ));
            }
            self.names.push(String::new());
        }
        self.check().map(|()| self)
    }
}

/// Reads interfaces, and options as [`set`](Builder::set) takes them, with spaces between them.
///
/// ```
/// let options: qxdp_udp::Builder = "eth0 eth1 mode=native workers=4 fallback=true".parse()?;
/// # Ok::<(), qxdp_udp::Error>(())
/// ```
impl FromStr for Builder {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut words = text.split_whitespace();
        let builder = words.try_fold(Self::unnamed(), |builder, word| match word.split_once('=') {
            Some((name, value)) => builder.set(name, value),
            None if SETTINGS.iter().any(|(name, _)| is_same_word(name, word)) => {
                builder.set(word, "")
            }
            None => builder.set("interface", word),
        });
        builder?.finish()
    }
}

/// Reads a mode as it prints.
impl FromStr for XdpMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        one_of(&MODES, text).map_err(|advice| refuse("mode", text, &advice))
    }
}

/// Reads a wait mode as it prints.
impl FromStr for Wait {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        one_of(&WAITS, text).map_err(|advice| refuse("wait", text, &advice))
    }
}

pub(crate) fn is_same_word(known: &str, text: &str) -> bool {
    let fold = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    known.bytes().map(fold).eq(text.trim().bytes().map(fold))
}

fn one_of<T: Copy + Display>(all: &[T], text: &str) -> Result<T, String> {
    all.iter().copied().find(|one| is_same_word(&one.to_string(), text)).ok_or_else(|| {
        format!("use one of {}", all.iter().map(T::to_string).collect::<Vec<_>>().join(", "))
    })
}

fn switch(text: &str) -> Result<bool, String> {
    one_of(&[true, false], text)
}

fn number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| "write a whole number in the option's range".into())
}

fn with_rule(
    mut builder: Builder,
    add: impl FnOnce(&mut Rules) -> Result<&mut Rules, RulesError>,
) -> Result<Builder, String> {
    add(builder.rules.get_or_insert_default()).map_err(|error| error.to_string())?;
    Ok(builder)
}

fn refuse(name: &str, value: &str, advice: &str) -> Error {
    Error::Invalid(format!("`{name}` cannot be {}: {advice}", quote(value)))
}

fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(MAX_QUOTED).collect::<String>())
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
        assert_eq!((admitted, rules.into_set().source_rate), ([true, false, false], Some(9)));
    }

    #[test]
    fn modes_read_back_as_they_print() {
        assert_eq!(MODES.map(|mode| mode.to_string().parse::<XdpMode>().unwrap()), MODES);
        assert_eq!(WAITS.map(|wait| wait.to_string().parse::<Wait>().unwrap()), WAITS);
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
