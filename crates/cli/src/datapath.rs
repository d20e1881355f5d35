//! The flags that `serve` and `get` share: where packets go, and their capture.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches,
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use quinn_xdp::{Builder, Datapath, Device, Interface, XdpMode};
use qxdp_udp::internal::{Flag, FlagForm, SETTINGS, Setting};

use crate::{background::FlushOnDrop, capture, failure::BadFlags};

#[derive(Args)]
#[command(next_help_heading = "Datapath")]
pub(crate) struct Flags {
    /// Attach AF_XDP to this interface, or with `auto` to those of the default routes. May be
    /// repeated. Without it, a kernel socket is used
    #[arg(long, short, value_name = "IF")]
    interface: Vec<String>,
    #[command(flatten)]
    options: OptionFlags,
    /// Write the packets of both directions to a pcap file
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
}

impl Flags {
    /// Opens the interface with the further options of `configure`, and the capture file if any.
    pub(crate) fn open(
        &self,
        configure: impl FnOnce(Builder) -> Builder,
    ) -> Result<(Interface, Option<FlushOnDrop>)> {
        let mut builder = self.builder()?;
        let capture = self.capture.as_deref().map(capture::create).transpose()?;
        if let Some(records) = capture.clone() {
            builder = builder.tap(move |_, frame| capture::record(&records, frame));
        }
        let capture = capture.map(FlushOnDrop);
        Ok((configure(builder).open()?, capture))
    }

    /// Stands in for `--memory-budget`, unless that is given or the mode is named as zero-copy,
    /// whose driver decides what it needs.
    pub(crate) fn set_default_memory_budget(&mut self, bytes: usize) {
        let options = &mut self.options.0;
        if !options.iter().any(|(name, text)| *name == "memory_budget" || text == "zero-copy") {
            options.push(("memory_budget", format!("{bytes}B")));
        }
    }

    /// Says which path is in use.
    pub(crate) fn describe(&self, nic: &Interface) -> String {
        match nic.datapath() {
            Datapath::Kernel if self.interface.is_empty() => {
                "a kernel socket (--interface IF turns on AF_XDP)".into()
            }
            // The library has logged the reason.
            Datapath::Kernel => "a kernel socket".into(),
            mode => match &nic.devices()[..] {
                [only] if only.name == nic.name() => {
                    format!("AF_XDP on {} in {mode} mode", only.name)
                }
                devices => {
                    let each =
                        |device: &Device| format!("{} in {} mode", device.name, device.datapath);
                    let each: Vec<_> = devices.iter().map(each).collect();
                    format!("AF_XDP on {}, by {}", nic.name(), each.join(" and "))
                }
            },
        }
    }

    fn builder(&self) -> Result<Builder> {
        let mut names = self.interface.iter().map(String::as_str);
        let mut builder = Interface::builder(names.next().unwrap_or_default());
        for name in names {
            builder = builder.interface(name);
        }
        for (name, text) in &self.options.0 {
            builder = builder.set(name, text)?;
        }
        if self.interface.is_empty() {
            if self.options.0.iter().any(|(name, text)| *name == "mode" && text != "auto") {
                let problem = "--xdp-mode needs an interface to attach to: add --interface IF";
                bail!(BadFlags(problem.into()));
            }
            builder = builder.mode(XdpMode::Off);
        }
        Ok(builder)
    }
}

/// The flags that the library declares with its options, as each option's name and text.
struct OptionFlags(Vec<(&'static str, String)>);

impl Args for OptionFlags {
    fn augment_args(command: Command) -> Command {
        command.args(SETTINGS.iter().filter_map(|setting| Some(argument(setting, setting.flag?))))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for OptionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting: &Setting| {
            Some((setting.name, matches.get_one::<String>(setting.flag?.long)?.clone()))
        };
        Ok(Self(SETTINGS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// An argument whose value, once parsed, is the option's text.
fn argument(setting: &'static Setting, flag: Flag) -> Arg {
    let mut argument = Arg::new(flag.long).long(flag.long).help(flag.help).action(ArgAction::Set);
    if flag.needs_interface {
        argument = argument.requires("interface");
    }
    match flag.form {
        FlagForm::Switch(value) => {
            argument.num_args(0).default_missing_value(if value { "true" } else { "false" })
        }
        // Trying the value here lets clap name the flag in the error.
        FlagForm::Value(name) => argument.value_name(name).value_parser(|text: &str| {
            (setting.set)(Interface::builder(""), text).map(|_| text.to_owned())
        }),
        FlagForm::Word(words) => argument
            .value_name("MODE")
            .value_parser(PossibleValuesParser::new(words))
            .default_value(words[0]),
        FlagForm::Mebibytes => argument
            .value_name("MIB")
            .value_parser(value_parser!(u16).map(|size| format!("{size}MiB"))),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        flags: Flags,
    }

    fn options(line: &str) -> Result<String> {
        let line = Line::try_parse_from(["qxdp"].into_iter().chain(line.split_whitespace()))?;
        Ok(format!("{:?}", line.flags.builder()?))
    }

    #[test]
    fn each_flag_sets_its_option() {
        let flags = "-i eth0 -i eth1 --xdp-mode zero-copy --fallback --bypass-host-policy \
                     --wait busy-poll --queues 0-1 --follow-devices --next-program /a \
                     --pin-program /b --rx-ring 512 --tx-ring 128 --frame-size 4096 --batch-size 8 \
                     --memory-budget 16 --no-need-wakeup --no-ipv4-checksum --checksum-offload";
        let text = "eth0 eth1 mode=zero-copy fallback=true bypass_host_policy=true wait=busy-poll \
                    queues=0,1 follow_devices=true next_program=/a pin_program=/b rx_ring=512 \
                    tx_ring=128 frame_size=4096 batch_size=8 memory_budget=16MiB need_wakeup=false \
                    ipv4_checksum=false checksum_offload=true";
        for (flags, text) in [(flags, text), ("-i eth0", "eth0"), ("", "mode=off")] {
            assert_eq!(options(flags).unwrap(), format!("{:?}", text.parse::<Builder>().unwrap()));
        }
    }

    #[test]
    fn a_bad_flag_is_named() {
        for (flags, expected) in [
            ("--rx-ring many", "--rx-ring"),
            ("-i eth0 --xdp-mode off", "zero-copy"),
            ("--memory-budget 1GiB", "--memory-budget"),
            ("--queues 0", "--interface"),
            ("--xdp-mode native", "--interface"),
        ] {
            let error = options(flags).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
